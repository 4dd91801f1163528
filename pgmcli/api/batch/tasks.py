"""Builds the fit tasks that a `pgm batch` command line requests."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pgmcli.api.batch.names import derive_directory_names, derive_fit_names
from pgmcli.api.batch.records import BatchRequest, FitTask
from pgmcli.api.options import PLOT_FORMATS
from pgmcli.errors import Diagnostics, InputError, Location
from pgmcli.results.directory import DONE_FILE, RUN_JSON
from pgmcli.spec import load_spec
from pgmcli.spec.records import InMemoryOverrides, Overrides, Spec, get_stem, list_data_files
from pgmcli.spec.yaml.loader import read_spec_text

if TYPE_CHECKING:
    from pgmcli.api.batch.groups import TablePartition
    from pgmcli.api.batch.settings import OverrideTable

OVERVIEW_FILE = "batch.csv"
FIGURE_STEM = "estimates"
RESERVED_FILE_NAMES = (OVERVIEW_FILE, RUN_JSON, DONE_FILE, *map(f"{FIGURE_STEM}.{{}}".format, PLOT_FORMATS))


class BatchTasks:
    """A lazy iterable of the tasks of a batch. The spec is read once, so all fits use one version."""

    def __init__(self, request: BatchRequest) -> None:
        self._request = request
        text, path = read_spec_text(request.spec), str(request.spec)
        self._overrides = InMemoryOverrides(**vars(request.overrides), text=text, display_name=path)
        diagnostics = Diagnostics()
        spec = load_spec(request.spec, self._overrides, diagnostics)
        source = next((source for source in spec.data.values() if not source.plate), None)
        if source is None:
            diagnostics.raise_errors()
            raise InputError("a batch requires a table under `data`, but the spec has none", Location(path))
        if request.files and source.name in request.overrides.data:
            message = f"`--data {source.name}=...` conflicts with the FILE arguments, which replace table"
            raise InputError(f"{message} `{source.name}`", Location("--data"))
        self._table_name = source.name
        data = {**request.overrides.data, **({source.name: request.files[0]} if request.files else {})}
        self.spec = load_valid_spec(request.spec, replace(self._overrides, data=data))
        table_path = request.override_table_path
        self._override_table = self._read_override_table(table_path) if table_path else None
        self.input_paths = [*list_data_files(self.spec), *request.files, *filter(None, [table_path])]
        self._files = dict(zip(derive_fit_names(request.files), request.files, strict=True))
        self._groups: TablePartition | None = None
        column = request.group_column
        self.names = names = list(self._files) if column is None else self._read_groups(column)
        directory_names = derive_directory_names(names, RESERVED_FILE_NAMES)
        self.directory_names = dict(zip(names, directory_names, strict=True))

    def __iter__(self) -> Iterator[FitTask]:
        request = self._request
        for name in self.names:
            overrides, diagnostics = self._overrides, Diagnostics()
            with diagnostics.catch_errors():
                overrides = self._build_overrides(name)
            group = self._groups.get_group(name) if self._groups else None
            inputs = request.out / self.directory_names[name], request.spec, overrides, self._table_name
            settings = request.plot_format, max(1, request.jobs // len(self.names)), request.resume
            yield FitTask(name, *inputs, *settings, group, tuple(diagnostics.entries))

    def _build_overrides(self, name: str) -> InMemoryOverrides:
        base, table, file = self._overrides, self._override_table, self._files.get(name)
        data = {self._table_name: file} if file else {}
        nodes = table.get_overrides([name, get_stem(file)] if file else [name]) if table else {}
        return replace(base, data={**base.data, **data}, nodes={**base.nodes, **nodes})

    def _read_override_table(self, path: Path) -> OverrideTable:
        from pgmcli.api.batch.settings import OverrideTable

        override_table = OverrideTable(path, self.spec)
        for node in override_table.node_names:
            if node in self._overrides.nodes:
                raise InputError(f"`{node}` is also set by a column of {path}", Location("--set"))
        return override_table

    def _read_groups(self, column: str) -> list[str]:
        from pgmcli.api.batch.groups import TablePartition

        source = self.spec.data[self._table_name]
        self._groups = groups = TablePartition(source, self.spec, column)
        if source.where is None:
            return groups.names
        names = [name for name in groups.names if not groups.is_excluded(name, self._load_fit_spec(name))]
        if not names:
            raise InputError(f"no row of `{source.name}` satisfies `where`", source.where.location)
        return names

    def _load_fit_spec(self, name: str) -> Spec:
        """Load the spec with the overrides of fit `name`, since `where` may use a `--with` node."""
        if self._override_table:
            with suppress(InputError):  # the fit reports the error
                return load_valid_spec(self._request.spec, self._build_overrides(name))
        return self.spec


def load_valid_spec(path: Path, overrides: Overrides) -> Spec:
    diagnostics = Diagnostics()
    spec = load_spec(path, overrides, diagnostics)
    diagnostics.raise_errors()
    return spec
