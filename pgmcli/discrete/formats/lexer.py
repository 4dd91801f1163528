"""Splits a text file into tokens, whose source locations are computed only for diagnostics."""

import itertools
import re
from contextlib import suppress
from functools import cached_property

from pgmcli.errors import InputError, Location
from pgmcli.labels import normalise_label
from pgmcli.text import decode_text

MAX_DIGITS = 18


class TokenStream:
    def __init__(self, content: bytes, file: str, pattern: re.Pattern[str]) -> None:
        """Tokenise `content` by group 1 of `pattern`. Matches without it, such as comments, are skipped."""
        text = decode_text(content, file).replace("\r\n", "\n").replace("\r", "\n")
        self.source = normalise_label(text)
        self._file, self._pattern = file, pattern
        self.texts: list[str] = list(filter(None, pattern.findall(self.source)))
        self.position = 0  # the index of the next token

    def get_location(self, index: int) -> Location:
        """Return the location of token `index`, or of the last token if `index` is past the end."""
        if not self.texts:
            return Location(self._file, 1)
        matches = (match for match in self._pattern.finditer(self.source) if match[1])
        start, end = next(itertools.islice(matches, min(index, len(self.texts) - 1), None)).span(1)
        line_start, line_number = self.source.rfind("\n", 0, start) + 1, self.source.count("\n", 0, start) + 1
        line = self.source[line_start:].partition("\n")[0].rstrip()
        return Location(self._file, line_number, start - line_start + 1, end - start, line)

    @cached_property
    def _spans(self) -> list[tuple[int, int]]:
        return [match.span(1) for match in self._pattern.finditer(self.source) if match[1]]

    def get_text_between(self, left_index: int, right_index: int) -> str:
        """Return the source text between two tokens, including whitespace and comments."""
        return self.source[self._spans[left_index][1] : self._spans[right_index][0]]

    def peek_token(self) -> str:
        return self.texts[self.position] if self.position < len(self.texts) else ""

    def build_error(self, message: str, index: int, hint: str = "") -> InputError:
        return InputError(message, self.get_location(index), hint)

    def build_syntax_error(self, description: str) -> InputError:
        actual = f"found `{self.peek_token()[:40]}`" if self.peek_token() else "the file ends"
        return self.build_error(f"expected {description}, but {actual}", self.position)

    def accept_token(self, token: str) -> bool:
        is_match = self.peek_token() == token
        self.position += is_match
        return is_match

    def require_token(self, token: str) -> None:
        if not self.accept_token(token):
            raise self.build_syntax_error(f"`{token}`")

    def read_integer(self, description: str, minimum: int = 0, maximum: int = 10**MAX_DIGITS) -> int:
        token = self.peek_token()
        if not (token.isdecimal() and len(token) <= MAX_DIGITS):
            raise self.build_syntax_error(description)
        number = int(token)
        if not minimum <= number <= maximum:
            bound = f"at least {minimum:,}" if number < minimum else f"at most {maximum:,}"
            raise self.build_syntax_error(f"{description} ({bound})")
        self.position += 1
        return number

    def read_floats(self, count: int, description: str) -> list[float]:
        values: list[float] = []
        try:
            values = list(map(float, self.texts[self.position : self.position + count]))
        except ValueError:
            with suppress(ValueError):  # parse again, to locate the invalid token
                for token in self.texts[self.position :]:
                    values.append(float(token))
        self.position += len(values)
        if len(values) < count:
            raise self.build_syntax_error(description)
        return values
