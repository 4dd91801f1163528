"""Defines diagnostics, source locations and exit statuses, and formats error messages."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Self

EXCERPT_WIDTH = 100


class ExitStatus(IntEnum):
    """The exit status of a command."""

    TRUSTED = 0
    INTERNAL_ERROR = 1
    INVALID_INPUT = 2
    UNTRUSTED = 3
    EXPECTATION_FAILED = 4
    INTERRUPTED = 130
    TERMINATED = 143


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that the stack unwinds as it does on SIGINT."""


@dataclass(frozen=True)
class OptionStyle:
    """Formats the specifier `name` or `name=value` as a command-line option, or as a Python argument."""

    is_python: bool

    def __format__(self, specifier: str) -> str:
        name, _, value = specifier.partition("=")
        if value == "True":  # a flag
            return f"`{specifier}`" if self.is_python else format(self, name)
        if self.is_python:
            return f'`{name}="{value}"`' if value else f"`{name}`"
        return f"`{f'--{name.replace("_", "-")} {value}'.strip()}`"


COMMAND_LINE_STYLE, PYTHON_STYLE = OptionStyle(is_python=False), OptionStyle(is_python=True)


@dataclass(frozen=True, slots=True)
class Location:
    """A span of a file or of a command-line option. `line` and `column` are 1-based."""

    file: str
    line: int | None = None
    column: int | None = None
    length: int = 1
    text: str = field(default="", compare=False, repr=False)  # the full line, for the excerpt
    option: str = field(default="", compare=False)  # the Python argument that `file` corresponds to

    @classmethod
    def from_option(cls, name: str) -> Self:
        return cls(f"--{name.replace('_', '-')}", option=name)

    def __str__(self) -> str:
        return ":".join(
            str(component) for component in (self.file, self.line, self.column) if component is not None
        )


@dataclass(frozen=True)
class Diagnostic:
    message: str
    location: Location | None = None
    hint: str = ""
    option: str = ""  # the `OptionStyle` specifier that `{option}` stands for in `message` and `hint`

    def format_options(self, style: OptionStyle = COMMAND_LINE_STYLE) -> Diagnostic:
        """Return a copy whose message, hint and location name their options in `style`."""
        message, location, hint = self.message, self.location, self.hint
        if self.option:
            message, hint = (text.replace("{option}", format(style, self.option)) for text in (message, hint))
        if style.is_python and location and location.option:
            location = replace(location, file=location.option)
        return Diagnostic(message, location, hint)

    def __str__(self) -> str:
        if self.option:
            return str(self.format_options())
        location = self.location
        heading = f"{location}: error: {self.message}" if location else f"error: {self.message}"
        if location is None or not location.text:
            return f"{heading}\n      {self.hint}" if self.hint else heading
        offset = (location.column or 1) - 1
        start = max(0, offset - EXCERPT_WIDTH // 2) if len(location.text) > EXCERPT_WIDTH else 0
        excerpt = "".join(c if c.isprintable() else " " for c in location.text[start : start + EXCERPT_WIDTH])
        caret_width = max(1, min(location.length, len(excerpt) - offset + start))
        caret = " " * (offset - start) + "^" * caret_width + " " if location.column else ""
        line_number = f"{location.line or '':>5}"
        lines = [heading, f"{line_number} | {excerpt}"]
        if caret or self.hint:
            lines.append(f"{' ' * len(line_number)} | {caret}{self.hint}".rstrip())
        return "\n".join(lines)

    def to_json(self) -> dict[str, str | int | None]:
        formatted, location = self.format_options(), self.location or Location("")
        message = f"{formatted.message} ({formatted.hint})" if self.hint else formatted.message
        file = location.file or None
        return {"file": file, "line": location.line, "column": location.column, "message": message}


class InputError(Exception):
    """The spec, the data or the command line is invalid (exit status 2).

    An instance with no diagnostics signals a dependency on an error that is already reported.
    """

    def __init__(
        self, message: str = "", location: Location | None = None, hint: str = "", option: str = ""
    ) -> None:
        super().__init__(message)
        diagnostic = Diagnostic(message, location, hint, option)
        self.diagnostics: tuple[Diagnostic, ...] = (diagnostic,) if message else ()

    @classmethod
    def from_diagnostics(cls, *diagnostics: Diagnostic) -> Self:
        error = cls()
        error.diagnostics = diagnostics
        return error

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


def diagnose_exception(error: BaseException) -> tuple[tuple[Diagnostic, ...], ExitStatus]:
    """Return the diagnostics and the exit status to report for `error`, instead of a traceback."""
    if isinstance(error, InputError):
        return tuple(map(Diagnostic.format_options, error.diagnostics)), ExitStatus.INVALID_INPUT
    if isinstance(error, Terminated):
        return (Diagnostic("terminated"),), ExitStatus.TERMINATED
    if isinstance(error, KeyboardInterrupt):
        return (Diagnostic("interrupted"),), ExitStatus.INTERRUPTED
    if isinstance(error, OSError | MemoryError):
        return (Diagnostic(str(error) or "out of memory"),), ExitStatus.INTERNAL_ERROR
    if os.environ.get("PGM_TRACEBACK"):
        raise error
    hint = "please report it, with the traceback printed under PGM_TRACEBACK=1"
    return (
        Diagnostic(f"internal error in pgm: {type(error).__name__}: {error}", hint=hint),
    ), ExitStatus.INTERNAL_ERROR


class Diagnostics:
    """Collects diagnostics, so that one run reports all errors."""

    def __init__(self) -> None:
        self.entries: list[Diagnostic] = []

    def add_error(
        self, message: str, location: Location | None = None, hint: str = "", option: str = ""
    ) -> None:
        self.entries.append(Diagnostic(message, location, hint, option))

    @contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Record the diagnostics of an `InputError` raised in the block, and suppress it."""
        try:
            yield
        except InputError as error:
            self.entries += error.diagnostics

    def to_error(self) -> InputError:
        def get_sort_key(diagnostic: Diagnostic) -> tuple[str, int, int]:
            location = diagnostic.location or Location("")
            return location.file, location.line or 0, location.column or 0

        return InputError.from_diagnostics(*sorted(dict.fromkeys(self.entries), key=get_sort_key))

    def raise_errors(self) -> None:
        if self.entries:
            raise self.to_error()


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return a hint that names the closest match to `name` in `candidates`, or "" if none is close."""
    by_casefold = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.casefold(), by_casefold, n=1)
    return f"did you mean `{by_casefold[matches[0]]}`?" if matches else ""


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """Quote and join the first `max_count` of `names`, and append the count of the others."""
    all_names = list(names)
    formatted = ", ".join(f"`{name}`" for name in all_names[:max_count])
    return (
        formatted if len(all_names) <= max_count else f"{formatted} and {len(all_names) - max_count:,} more"
    )


MAX_LISTED_NAMES = 4
LOG_DENSITY = "the log density"


def join_names(names: Iterable[str]) -> str:
    quoted_names = [name if name == LOG_DENSITY else f"`{name}`" for name in dict.fromkeys(names)]
    if len(quoted_names) > MAX_LISTED_NAMES:
        quoted_names[MAX_LISTED_NAMES - 1 :] = [f"{len(quoted_names) - MAX_LISTED_NAMES + 1:,} more"]
    *leading_names, last_name = quoted_names
    return f"{', '.join(leading_names)} and {last_name}" if leading_names else last_name
