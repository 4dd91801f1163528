"""Detects the encoding of spec, table and network files, and decodes them."""

from pgmcli.errors import InputError, Location

# Restricted, because one accented label is too little evidence to select among all code pages.
ENCODINGS = frozenset({"ascii", "cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"})


def decode_text(content: bytes, file: str) -> str:
    """Decode `content`, removing its byte-order mark and preserving its line endings."""
    import chardet

    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)["encoding"]
    try:
        return content.decode(encoding or "undefined")  # the standard codec that always raises UnicodeError
    except UnicodeError:
        message = f"`{file}` is not text encoded in UTF-8, UTF-16 or Windows-1252"
        raise InputError(message, Location(file), "save as UTF-8, without control characters") from None
