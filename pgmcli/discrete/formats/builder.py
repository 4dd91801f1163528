"""Validates parsed tables and stacks them into a network."""

import graphlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmcli import limits
from pgmcli.discrete.network import Array, FactorBlock, NamedNetwork, Network, VariableGroup
from pgmcli.errors import InputError, Location, suggest_name

SUM_TOLERANCE = 1e-3
PRUNING_TOLERANCE = 1e-9  # pruning preserves results only if the rows sum to 1 within this tolerance
MAX_SCOPE_SIZE = 32
EVIDENCE_NOTE = "the tables contain evidence (a row of zeros, or a variable with one state)"

LocationGetter = Callable[[], Location]


@dataclass(frozen=True)
class ImportedNetwork:
    named_network: NamedNetwork
    parents: Mapping[str, tuple[str, ...]]  # per node, in file order; empty in a Markov network
    factors: Sequence[tuple[str, ...]]  # the scopes of a Markov network

    @cached_property
    def undirected_edges(self) -> list[tuple[str, str]]:
        """The distinct pairs of variables that share a factor."""
        pairs = (pair for scope in self.factors for pair in itertools.combinations(scope, 2))
        return list({frozenset(pair): pair for pair in pairs}.values())


@dataclass(frozen=True, slots=True)
class NetworkVariable:
    name: str
    states: Sequence[str]
    locate: LocationGetter


@dataclass(frozen=True, slots=True)
class ParsedTable:
    scope: Sequence[int]  # the child is last
    entries: Sequence[float] | Array  # the last variable varies fastest
    locate: LocationGetter
    locate_row: Callable[[int], Location]


class NetworkBuilder:
    def __init__(self, file: str, is_directed: bool, allow_evidence: bool = False) -> None:
        """Create a builder. With `allow_evidence`, a conditional table may be multiplied by evidence."""
        self.notes: list[str] = []
        self._allow_evidence, self._has_evidence = allow_evidence, False
        self.variables: list[NetworkVariable] = []
        self.tables: list[ParsedTable] = []
        self._file, self._is_directed = file, is_directed
        self._indices: dict[str, int] = {}
        self._entry_count = 0

    def declare_variable(self, name: str, states: Sequence[str], locate: LocationGetter) -> None:
        if name in self._indices:
            raise InputError(f"the variable `{name}` is declared twice", locate())
        if not states:
            raise InputError(f"the variable `{name}` has no states", locate())
        if isinstance(states, list) and len(set(states)) < len(states):
            state = Counter(states).most_common(1)[0][0]
            raise InputError(f"the variable `{name}` lists the state `{state}` twice", locate())
        self._reserve_entries(len(states), locate)
        self._indices[name] = len(self.variables)
        self.variables.append(NetworkVariable(name, states, locate))

    def find_variable(self, name: str, locate: LocationGetter) -> int:
        if name not in self._indices:
            hint = suggest_name(name, self._indices)
            raise InputError(f"`{name}` is not a declared variable", locate(), hint)
        return self._indices[name]

    def reserve_table(self, scope: Sequence[int], locate: LocationGetter) -> int:
        """Return the entry count for `scope`, checking the size limits before any entry is stored."""
        if len(scope) > MAX_SCOPE_SIZE:
            message = f"the table has {len(scope):,} variables; the limit is {MAX_SCOPE_SIZE}"
            raise InputError(message, locate())
        if len(set(scope)) < len(scope):
            name = self.variables[max(scope, key=scope.count)].name
            raise InputError(f"the table's scope contains the variable `{name}` twice", locate())
        entry_count = math.prod(len(self.variables[i].states) for i in scope)
        self._reserve_entries(entry_count, locate)
        return entry_count

    @staticmethod
    def build_count_error(actual: int, expected: int, location: Location, hint: str = "") -> InputError:
        message = f"the table has {actual:,} entries, but its scope requires {expected:,}"
        return InputError(message, location, hint)

    def format_row_name(self, scope: Sequence[int], row: int) -> str:
        *parents, child = (self.variables[i] for i in scope)
        positions = np.unravel_index(row, [len(parent.states) for parent in parents])
        states = ", ".join(parent.states[int(i)] for parent, i in zip(parents, positions, strict=True))
        return f"the row `{states}` of `{child.name}`" if parents else f"the table of `{child.name}`"

    def build_network(self) -> ImportedNetwork:
        if not self.variables:
            raise InputError(f"`{self._file}` declares no variables", Location(self._file, 1))
        names, sizes = list(self._indices), [len(variable.states) for variable in self.variables]
        parents = self._collect_parents() if self._is_directed else {}
        by_shape: dict[tuple[int, ...], list[ParsedTable]] = {}
        for table in self.tables:
            by_shape.setdefault(tuple(sizes[i] for i in table.scope), []).append(table)
        blocks = [block for shape, tables in by_shape.items() for block in self._build_blocks(shape, tables)]
        network = Network(np.array(sizes, dtype=np.intp), blocks)
        indices = np.arange(len(names))[:, None]
        groups = {v.name: VariableGroup((), v.states, indices[i]) for i, v in enumerate(self.variables)}
        if self._has_evidence:  # evidence couples the parents, so d-separation would be invalid
            self._is_directed, parents = False, {}
            self.notes.append(f"{EVIDENCE_NOTE}, so the file is read as a Markov network")
        named_network = NamedNetwork(network, groups, () if self._is_directed else (network,), self.notes)
        parent_names = {name: tuple(names[p] for p in parents.get(i, ())) for i, name in enumerate(names)}
        factors = [] if self._is_directed else [tuple(names[i] for i in table.scope) for table in self.tables]
        return ImportedNetwork(named_network, parent_names, factors)

    def _reserve_entries(self, entry_count: int, locate: LocationGetter) -> None:
        self._entry_count += entry_count
        if self._entry_count > limits.MAX_ELEMENTS:
            size = f"the network has at least {self._entry_count:,} table cells"
            raise InputError(f"{size}; the limit is {limits.MAX_ELEMENTS:,} cells", locate())

    def _collect_parents(self) -> dict[int, Sequence[int]]:
        cpds: dict[int, ParsedTable] = {}
        for table in self.tables:
            if cpds.setdefault(table.scope[-1], table) is not table:
                name = self.variables[table.scope[-1]].name
                raise InputError(f"`{name}` has more than one probability table", table.locate())
        for i, variable in enumerate(self.variables):
            if i not in cpds:
                raise InputError(f"`{variable.name}` has no probability table", variable.locate())
        parents = {child: table.scope[:-1] for child, table in cpds.items()}
        try:
            graphlib.TopologicalSorter(parents).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            path = " -> ".join(self.variables[i].name for i in cycle[:12]) + " -> ..." * (len(cycle) > 12)
            raise InputError(f"the network has a cycle: {path}", cpds[cycle[0]].locate()) from None
        return parents

    def _build_blocks(self, shape: tuple[int, ...], tables: Sequence[ParsedTable]) -> list[FactorBlock]:
        scopes = np.array([table.scope for table in tables], dtype=np.intp)
        rows = np.array([table.entries for table in tables]).reshape(len(tables), -1, *shape[-1:] or [1])
        is_valid = np.isfinite(rows) & (rows >= 0)
        if not is_valid.all():
            index, row, state = map(int, np.unravel_index(np.argmin(is_valid), rows.shape))
            entry = rows[index, row, state]
            message = f"the table contains {entry:g}, but entries must be finite and non-negative"
            raise InputError(message, tables[index].locate_row(row))
        cpd_mask = self._check_row_sums(rows, tables) if self._is_directed else np.zeros(len(tables), bool)
        with np.errstate(divide="ignore"):
            log_tables = np.log(rows, out=rows).reshape(len(tables), *shape)
        partitions = ((cpd_mask, True), (~cpd_mask, False))
        return [
            FactorBlock(scopes[mask], log_tables[mask], is_cpd) for mask, is_cpd in partitions if mask.any()
        ]

    def _check_row_sums(self, rows: Array, tables: Sequence[ParsedTable]) -> np.ndarray:
        """Return a mask of the exactly normalised `tables`, and reject errors above `SUM_TOLERANCE`."""
        with np.errstate(over="ignore"):
            sums = rows.sum(axis=2)
        errors = abs(sums - 1)
        is_invalid = errors > SUM_TOLERANCE + PRUNING_TOLERANCE
        if self._allow_evidence:
            # An observed variable keeps one state, whose entry is a likelihood. Excluded rows are all zeros.
            is_evidence = is_invalid & (sums < 1 if rows.shape[2] == 1 else sums == 0)
            self._has_evidence |= bool(is_evidence.any())
            is_invalid &= ~is_evidence
        if len(invalid_rows := np.flatnonzero(is_invalid)):
            index, row = divmod(int(invalid_rows[0]), sums.shape[1])
            row_name = self.format_row_name(tables[index].scope, row)
            message = f"{row_name} sums to {sums[index, row]:.7g}, not 1"
            raise InputError(message, tables[index].locate_row(row), "probabilities are never rescaled")
        return errors.max(axis=1) <= PRUNING_TOLERANCE
