"""Represents a YAML document as string scalars, lists and mappings with source locations."""

import bisect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pgmcli.errors import Location

NO_BREAK_HINT = "replace the no-break space (U+00A0) with an ASCII space"
NOT_BLANK = re.compile(r"\S")
# For each quoting style, the source spans that map to contiguous spans of a scalar's text.
QUOTED_RUNS = {
    '"': re.compile(r'(?P<escape>\\(?:x..|u.{4}|U.{8}|[^\snrt]))|\\.?|[^\s\\"]+'),
    "'": re.compile(r"(?P<escape>'')|[^\s']+"),
}
UNQUOTED_RUN = re.compile(r"\S+")

Locator = Callable[[int, int], Location]  # takes start and end offsets in a scalar's text


@dataclass(frozen=True, slots=True)
class SourceText:
    """The lines of a spec, or the value of a command-line option."""

    file: str
    lines: list[str]
    option: str = ""  # the name of the option, if any

    def locate_span(self, line: int, column: int, length: int = 1) -> Location:
        """Return the source location at the 0-based `line` and `column`."""
        text = self.lines[line] if line < len(self.lines) else ""
        length = max(1, min(length, len(text) - column))
        return Location(self.file, 1 + line, 1 + column, length, text, self.option)


@dataclass(slots=True, eq=False)
class YamlScalar:
    source: SourceText
    line: int
    column: int
    text: str
    style: str = ""  # a quote, `|`, `>`, or empty
    end: tuple[int, int] | None = None  # None if the text appears verbatim on one line

    @property
    def location(self) -> Location:
        if self.end is None:
            return self.source.locate_span(self.line, self.column, len(self.text))
        return self.make_locator()(0, len(self.text))

    def make_locator(self) -> Locator:
        """Return a function that maps text offsets to the source, across quotes, escapes and folding."""
        if self.end is None:
            return lambda start, end: self.source.locate_span(self.line, self.column + start, end - start)
        run_iterator = self._iterate_runs(*self.end)
        runs = [next(run_iterator, (0, self.line, self.column))]

        def locate_span(start: int, end: int) -> Location:
            while runs[-1][0] < start and (run := next(run_iterator, None)):
                runs.append(run)
            offset, line, column = runs[max(0, bisect.bisect_left(runs, (start + 1,)) - 1)]
            return self.source.locate_span(line, column + max(0, start - offset), end - max(start, offset))

        return locate_span

    def _iterate_runs(self, last_line: int, last_column: int) -> Iterator[tuple[int, int, int]]:
        """Yield the text offset, source line and source column of each run of characters."""
        pattern = QUOTED_RUNS.get(self.style, UNQUOTED_RUN)
        first_line = self.line + (self.style in ("|", ">"))
        cursor = 0
        for line, source_line in enumerate(self.source.lines[first_line : last_line + 1], first_line):
            start = self.column + source_line.startswith("'", self.column) if line == self.line else 0
            end = last_column if line == last_line else len(source_line)
            for run in pattern.finditer(source_line, start, end):
                if not (next_match := NOT_BLANK.search(self.text, cursor)):
                    return
                cursor = next_match.start()
                if run.lastgroup or self.text.startswith(run[0], cursor):
                    yield cursor, line, run.start()
                    cursor += 1 if run.lastgroup else len(run[0])


@dataclass(slots=True, eq=False)
class _YamlCollection:
    source: SourceText
    line: int
    column: int
    is_inline: bool  # flow style

    @property
    def location(self) -> Location:
        return self.source.locate_span(self.line, self.column)


@dataclass(slots=True, eq=False)
class YamlList(_YamlCollection):
    items: list[Tree]


@dataclass(slots=True, eq=False)
class YamlMap(_YamlCollection):
    pairs: dict[str, tuple[YamlScalar, Tree]]  # by the key's text

    def get(self, key: str) -> Tree | None:
        return self.pairs[key][1] if key in self.pairs else None


Tree = YamlScalar | YamlList | YamlMap


def make_option_scalar(option_name: str, text: str) -> YamlScalar:
    """Wrap `text`, the value of the option `option_name`, such as `max_time`, in a scalar."""
    return YamlScalar(SourceText(Location.from_option(option_name).file, [text], option_name), 0, 0, text)


def make_empty_mapping(origin: Tree) -> YamlMap:
    return YamlMap(origin.source, origin.line, origin.column, False, {})


def is_blank(tree: Tree) -> bool:
    return isinstance(tree, YamlScalar) and not tree.text.strip()


def iterate_scalars(tree: Tree) -> Iterator[YamlScalar]:
    """Yield every scalar in `tree` that is not a mapping key."""
    if isinstance(tree, YamlScalar):
        yield tree
        return
    for child in tree.items if isinstance(tree, YamlList) else (value for _, value in tree.pairs.values()):
        yield from iterate_scalars(child)
