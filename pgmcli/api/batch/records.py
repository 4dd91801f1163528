"""Defines the records that a batch exchanges with its workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pgmcli.errors import Diagnostic, ExitStatus, diagnose_exception
from pgmcli.spec.records import InMemoryOverrides, Overrides

if TYPE_CHECKING:
    from pgmcli.api.batch.groups import RowGroup

FIT_MODULE = "pgmcli.api.batch.fit"
STATISTICS = ("mean", "sd", "q16", "q50", "q84")


@dataclass(frozen=True)
class BatchRequest:
    spec: Path
    overrides: Overrides
    files: Sequence[Path]
    group_column: str | None
    override_table_path: Path | None  # the table of `--with`
    out: Path
    plot_format: str | None
    jobs: int
    resume: bool = False
    scheduler: str | None = None
    is_default_out: bool = False  # if so, `out` gets a suffix where a different invocation has used it


@dataclass(frozen=True)
class FitTask:
    """The inputs of one fit in a batch."""

    name: str
    output_directory: Path
    spec: Path
    overrides: InMemoryOverrides
    table_name: str  # the table that differs between fits
    plot_format: str | None
    jobs: int
    resume: bool
    group: RowGroup | None = None
    diagnostics: tuple[Diagnostic, ...] = ()  # errors found in advance, which fail the fit


@dataclass(frozen=True, slots=True)
class TaskResult:
    """The status and estimates of one fit in a batch."""

    status: str  # as in its run.json
    exit_status: ExitStatus
    failures: tuple[str, ...] = ()
    estimates: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # STATISTICS, by parameter
    is_skipped: bool = False

    @property
    def has_results(self) -> bool:
        return self.exit_status not in (ExitStatus.INTERNAL_ERROR, ExitStatus.INVALID_INPUT)


def make_failure_result(error: BaseException) -> TaskResult:
    diagnostics, status = diagnose_exception(error)
    messages = ((entry.location, entry.to_json()["message"]) for entry in diagnostics)
    failures = tuple(f"{location}: {text}" if location else str(text) for location, text in messages)
    return TaskResult("failed", status, failures)
