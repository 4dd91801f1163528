"""Resolves column names to column indices."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pgmcli.data.raw_table import RawTable, fold_header, parse_position
from pgmcli.errors import Diagnostics, InputError, Location, format_names, suggest_name
from pgmcli.labels import normalise_label
from pgmcli.spec.records import DataSpec, Identifier


class ColumnNames:
    """A table's headers. A name in `columns:` replaces its column's header and shadows equal ones."""

    def __init__(self, spec: DataSpec, raw_table: RawTable) -> None:
        self.raw_table = raw_table  # unfiltered
        self._build_index((index, header) for index, header in enumerate(raw_table.headers) if header)
        aliased_columns: list[tuple[int, str]] = []
        diagnostics = Diagnostics()
        for name, source in spec.columns.items():
            with diagnostics.catch_errors():
                aliased_columns.append((self._resolve_source(source), name))
        diagnostics.raise_errors()
        aliased_indices = {index for index, _ in aliased_columns}
        aliases = set(map(normalise_label, spec.columns))
        other_columns = [column for column in self._columns if normalise_label(column[1]) not in aliases]
        unaliased_columns = [column for column in other_columns if column[0] not in aliased_indices]
        self._build_index(sorted(aliased_columns + unaliased_columns))
        self.headers: Sequence[str] = list(dict.fromkeys(name for _, name in self._columns))
        if spec.key and not self.find_columns(spec.key.text):  # `key` may use the original header
            key = fold_header(spec.key.text)
            self._build_index(self._columns + [pair for pair in other_columns if fold_header(pair[1]) == key])

    def _build_index(self, columns: Iterable[tuple[int, str]]) -> None:
        self._columns = list(columns)
        self._by_exact_name: dict[str, set[int]] = defaultdict(set)
        self._by_folded_name: dict[str, set[int]] = defaultdict(set)
        for index, name in self._columns:
            self._by_exact_name[normalise_label(name)].add(index)
            self._by_folded_name[fold_header(name)].add(index)

    def has_column(self, name: str) -> bool:
        return bool(self.find_columns(name))

    def has_exact_column(self, name: str) -> bool:
        return normalise_label(name) in self._by_exact_name

    def find_columns(self, name: str) -> set[int]:
        """Return the indices of the columns that match `name` exactly, or else case-insensitively."""
        exact_matches = self._by_exact_name.get(normalise_label(name))
        return exact_matches or self._by_folded_name.get(fold_header(name), set())

    def get_column_index(self, name: str, location: Location | None = None) -> int:
        """Return the index of the unique column `name`; report errors at `location` or the header."""
        indices = sorted(self.find_columns(name))
        if len(indices) == 1:
            return indices[0]
        file, headers, names = self.raw_table.file, self.raw_table.headers, self._by_exact_name
        location = location or self.raw_table.header_location
        if not indices:
            hint = f"its columns are {format_names(names)}" if names else "it has no header"
            raise InputError(f"`{file}` has no column `{name}`", location, suggest_name(name, names) or hint)
        choices = " or ".join(f"column {index + 1} (`{headers[index]}`)" for index in indices[:4])
        hint = f"select one by position, as in `columns: {{{name}: {indices[0] + 1}}}`"
        raise InputError(f"`{name}` is ambiguous in `{file}`: it may be {choices}", location, hint)

    def _resolve_source(self, source: Identifier) -> int:
        position, column_count = parse_position(source.text), len(self.raw_table.headers)
        header_matches = self.find_columns(source.text)
        if position is None or (header_matches and not 1 <= position <= column_count):
            return self.get_column_index(source.text, source.location)
        if not 1 <= position <= column_count:
            hint = f"valid positions are 1 to {column_count}"
            raise InputError(f"`{self.raw_table.file}` has no column {position}", source.location, hint)
        if header_matches and position - 1 not in header_matches:
            reason = f"it is a position, and also the header of column {min(header_matches) + 1}"
            message = f"`{position}` is ambiguous in `{self.raw_table.file}`: {reason}"
            raise InputError(message, source.location, "give the column a header that is not a number")
        return position - 1
