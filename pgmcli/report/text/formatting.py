"""Round numbers to the precision of their uncertainty, and sanitise text for single-line display."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

FLOAT_DIGITS = 16
MATH_DELIMITER = re.compile(r"(?<!\\)\$")  # an unescaped `$`


def format_rounded(numbers: Sequence[float], uncertainty: float) -> list[str]:
    """Format `numbers` to two significant digits of `uncertainty`, with one exponent. NaN gives ""."""
    mantissas, exponent = format_mantissas(numbers, uncertainty)
    suffixes = (f"e{exponent}" if exponent and math.isfinite(number) else "" for number in numbers)
    return [mantissa + suffix for mantissa, suffix in zip(mantissas, suffixes, strict=True)]


def format_mantissas(numbers: Sequence[float], uncertainty: float) -> tuple[list[str], int]:
    """Return the mantissas of `numbers` and their common exponent, which is 0 for moderate values."""
    if not 0 < uncertainty < math.inf:
        return ["" if math.isnan(number) else f"{number + 0.0:.12g}" for number in numbers], 0
    leading_exponent = _find_leading_exponent([*numbers, uncertainty])
    last_exponent = max(_find_leading_exponent([uncertainty]) - 1, leading_exponent - FLOAT_DIGITS + 1)
    is_scientific = leading_exponent < -4 or (leading_exponent > 5 and last_exponent > 0)
    exponent = leading_exponent if is_scientific else 0
    return [_format_mantissa(float(number), last_exponent, exponent) for number in numbers], exponent


def format_median_and_errors(q16: float, median: float, q84: float) -> tuple[list[str], int]:
    """Return the mantissas of `median` and its upper and lower errors, rounded by the smaller error."""
    errors = [q84 - median, median - q16]
    return format_mantissas([median, *errors], min((error for error in errors if error > 0), default=0.0))


def compute_uncertainty(sd: float, q16: float, q84: float) -> float:
    """Return the smaller of `sd` and half the 68% interval, since a heavy tail inflates `sd`."""
    return min((width for width in (sd, (q84 - q16) / 2) if width > 0), default=0.0)


def _find_leading_exponent(numbers: Iterable[float]) -> int:
    max_magnitude = max(abs(number) for number in numbers if math.isfinite(number))
    return int(f"{max_magnitude:.1e}".partition("e")[2])


def _format_mantissa(number: float, last_exponent: int, exponent: int) -> str:
    if not math.isfinite(number):
        return "" if math.isnan(number) else str(number)
    mantissa = Decimal(number).quantize(Decimal(1).scaleb(last_exponent)).scaleb(-exponent)
    return f"{mantissa:zf}"


def sanitise_text(text: str) -> str:
    """Replace each control, line-break or format character in `text` by a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def has_unpaired_dollar(text: str) -> bool:
    """Return whether `text` has an odd number of unescaped `$`, and so is literal, not mathtext."""
    return len(MATH_DELIMITER.findall(text)) % 2 == 1


def strip_math_delimiters(text: str) -> str:
    return text if has_unpaired_dollar(text) else MATH_DELIMITER.sub("", text).replace(r"\$", "$")


def escape_dollars(text: str) -> str:
    return text.replace("$", r"\$")


def truncate_text(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length` by eliding the middle, since similar names differ at the ends."""
    if len(text) <= max_length:
        return text
    suffix_length = (max_length - 1) // 3
    return f"{text[: max_length - 1 - suffix_length]}…{text[len(text) - suffix_length :]}"
