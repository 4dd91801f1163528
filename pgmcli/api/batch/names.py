"""Derives the name of each fit, and a portable directory name from it."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from pgmcli.errors import InputError, Location
from pgmcli.spec.records import get_stem

UNSAFE_CHARACTERS = frozenset('/\\%:*?"<>|')  # on some file system; `%` starts an escape
MAX_NAME_BYTES = 120


def derive_fit_names(files: Sequence[Path]) -> list[str]:
    """Return the stem of each of `files`, or its full path if the stem is not unique."""
    for file, count in Counter(files).items():
        if count > 1:
            raise InputError(f"the FILE argument `{file}` is given {count} times", Location(str(file)))
    stem_counts = Counter(map(get_stem, files))
    names = [get_stem(file) if stem_counts[get_stem(file)] == 1 else str(file) for file in files]
    name_counts = Counter(names)  # the path `a.csv` is also the stem of `a.csv.txt`
    return [name if name_counts[name] == 1 else str(file) for name, file in zip(names, files, strict=True)]


def derive_directory_names(names: Sequence[str], reserved_names: Collection[str]) -> list[str]:
    """Return case-insensitively unique directory names that do not depend on the order of `names`."""
    escaped_names = list(map(_escape_name, names))
    counts = Counter(map(_fold_case, [*escaped_names, *reserved_names]))

    def is_valid(escaped: str) -> bool:
        return counts[_fold_case(escaped)] == 1 and 0 < len(escaped.encode()) <= MAX_NAME_BYTES

    pairs = zip(names, escaped_names, strict=True)
    return [escaped if is_valid(escaped) else _append_hash(escaped, name) for name, escaped in pairs]


def _escape_name(name: str) -> str:
    def escape_character(index: int, character: str) -> str:
        is_stripped = index in (0, len(name) - 1) and character in ". "
        if character.isprintable() and character not in UNSAFE_CHARACTERS and not is_stripped:
            return character
        return "".join(f"%{byte:02X}" for byte in os.fsencode(character))

    return "".join(escape_character(index, character) for index, character in enumerate(name))


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _append_hash(escaped_name: str, name: str) -> str:
    """Truncate `escaped_name`, and append `%~`, which no escaped name contains, and a hash of `name`."""
    prefix = escaped_name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return f"{prefix}%~{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}"
