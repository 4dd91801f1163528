"""Defines the typed, frozen records of a spec, with their source locations.

A record's `location` is that of its name. `is_invalid` marks a record whose error is already reported: its
name remains defined, so that references to it cause no further errors.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pgmcli.errors import Location
from pgmcli.spec.expression.ast import Syntax


@dataclass(frozen=True, slots=True)
class Identifier:
    """A name or label, verbatim, with its source location."""

    text: str
    location: Location


@dataclass(frozen=True)
class DataSpec:
    """A table from `file` or `values`, or an array if `plate` is set."""

    name: str
    location: Location
    file: Identifier | None = None  # as displayed in messages
    path: Path | None = None  # the resolved path of `file`
    values: Mapping[str, tuple[Identifier, ...]] | None = None
    key: Identifier | None = None
    columns: Mapping[str, Identifier] = field(default_factory=dict)  # name: header or 1-based position
    where: Syntax | None = None
    missing: tuple[str, ...] = ()
    date_format: str | None = None  # for `strptime`
    plate: tuple[Identifier, ...] = ()
    mask: Identifier | None = None
    mask_path: Path | None = None
    is_invalid: bool = False


@dataclass(frozen=True)
class PlateSpec:
    """A plate, defined by exactly one of `size`, `labels`, `levels`, `columns` and `like`."""

    name: str
    location: Location
    size: int | None = None
    labels: tuple[Identifier, ...] | None = None
    levels: tuple[Identifier, ...] | None = None  # columns, each `x` or `table.x`
    columns: Identifier | None = None  # a pattern
    like: Identifier | None = None
    is_invalid: bool = False


@dataclass(frozen=True)
class TableRow:
    location: Location
    states: tuple[Identifier, ...]  # one for each of `given` or `over`; none for a node without parents
    entries: tuple[Syntax, ...]  # one for each state of the node; a factor's row has one


@dataclass(frozen=True)
class NodeSpec:
    """A node. `short` stores the form `name: expression`, which is either a `dist` or a `value`.

    `--set` also assigns `short`, and clears `dist`, `value` and `table`.
    """

    name: str
    location: Location
    short: Syntax | None = None
    dist: Syntax | None = None
    value: Syntax | None = None
    plate: tuple[Identifier, ...] | None = None
    observed: Syntax | None = None  # one of the node's `states` is parsed as a `StringLiteral`
    lower: Syntax | None = None
    upper: Syntax | None = None
    is_upper_limit: Syntax | None = None
    is_lower_limit: Syntax | None = None
    ordered: Identifier | None = None
    when: Syntax | None = None
    first: Syntax | None = None
    marginalise: bool = True
    states: tuple[Identifier, ...] | None = None
    given: tuple[Identifier, ...] = ()
    table: tuple[TableRow, ...] | None = None
    selects: Syntax | None = None
    label: str | None = None
    unit: str | None = None
    is_overridden: bool = False
    is_invalid: bool = False


@dataclass(frozen=True)
class EdgeSpec:
    tail: Identifier
    head: Identifier
    is_directed: bool


@dataclass(frozen=True)
class FactorSpec:
    name: str
    location: Location
    over: tuple[Identifier, ...] = ()
    table: tuple[TableRow, ...] | None = None
    plate: tuple[Identifier, ...] = ()
    log: Syntax | None = None
    normalise: bool = True


@dataclass(frozen=True)
class FunctionSpec:
    name: str
    location: Location
    path: Path
    attribute: str


@dataclass(frozen=True)
class SamplerSpec:
    method: str = "auto"
    seed: int = 0
    ess: float = 1000
    max_time: float = 600
    ess_overridden: bool = False


@dataclass(frozen=True)
class PlotSpec:
    location: Location
    x: Syntax | None = None
    y: Identifier | None = None
    by: Identifier | None = None
    log: tuple[str, ...] = ()  # of `x` and `y`


@dataclass(frozen=True)
class ReportSpec:
    parameters: tuple[Identifier, ...] | None = None
    save: tuple[Identifier, ...] = ()
    outliers: Syntax | None = None
    threshold: float = 0.5
    plot: PlotSpec | None = None


@dataclass(frozen=True)
class ExpectSpec:
    condition: Syntax
    text: str
    probability: float


@dataclass(frozen=True)
class Spec:
    path: Path
    text: str  # the YAML text, with overrides applied
    title: str | None
    data: Mapping[str, DataSpec]
    plates: Mapping[str, PlateSpec]
    nodes: Mapping[str, NodeSpec]
    edges: tuple[EdgeSpec, ...]
    factors: Mapping[str, FactorSpec]
    functions: Mapping[str, FunctionSpec]
    sampler: SamplerSpec
    report: ReportSpec
    expect: tuple[ExpectSpec, ...]


@dataclass(frozen=True)
class Overrides:
    """The command-line options that override parts of a spec."""

    data: Mapping[str, Path] = field(default_factory=dict)
    data_dir: Path | None = None
    nodes: Mapping[str, str] = field(default_factory=dict)
    sampler: Mapping[str, str | float] = field(default_factory=dict)
    allow_python: bool = False


def list_data_files(spec: Spec) -> list[Path]:
    return [path for source in spec.data.values() for path in (source.path, source.mask_path) if path]


def get_stem(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem


@dataclass(frozen=True)
class InMemoryOverrides(Overrides):
    text: str = ""  # the spec's YAML, used instead of its file
    display_name: str = ""  # the spec's name in messages
    contents: Mapping[str, Any] = field(default_factory=dict)  # for a subset of the names in `data`


@dataclass(frozen=True)
class InMemoryData(DataSpec):
    content: Any = None  # an array, or a list of columns
