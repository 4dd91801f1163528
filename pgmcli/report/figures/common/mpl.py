"""Import matplotlib, isolate figures from the user's rcParams, and escape text for it.

No other module imports matplotlib. pyplot is never imported: it loads slowly, has global state and requires
the main thread.
"""

import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pgmcli.report.text import formatting

# importing matplotlib fails if MPLBACKEND names a backend that is not installed, as it may in a notebook
_backend = os.environ.pop("MPLBACKEND", None)
try:
    import matplotlib
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.collections import LineCollection, PathCollection, PolyCollection
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.mathtext import MathTextParser
    from matplotlib.patches import Patch
    from matplotlib.path import Path as Outline
    from matplotlib.ticker import MaxNLocator
finally:
    if _backend is not None:
        os.environ["MPLBACKEND"] = _backend
if _backend:
    with suppress(ValueError):
        matplotlib.rcParams["backend"] = _backend

__all__ = ["Axes", "Figure", "Line2D", "MaxNLocator", "Outline", "Patch", "colormaps"]
__all__ += ["LineCollection", "PathCollection", "PolyCollection"]

Style = dict[str, Any]  # keyword arguments of an artist

# The Okabe-Ito colour-blind-safe palette; its vermilion is reserved for warnings
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7a5230", "#6a51a3", "#999933")
FOREGROUND, GREY, WARNING_COLOUR = "#222222", "#666666", "#d53e00"
WARNING_STYLE: Style = {"color": WARNING_COLOUR, "weight": "bold"}
FAILURE_WARNING = "This run did not converge: do not trust this figure."
DPI, MAX_PIXELS, MAX_MATHTEXT_LENGTH = 200, 16e6, 300
STYLE = {
    "font.size": 9,
    "text.color": FOREGROUND,
    "axes.linewidth": 0.7,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "svg.hashsalt": "pgm",
}
SAVE_OPTIONS: dict[str, Style] = {
    ".png": {"pil_kwargs": {"compress_level": 2}},
    ".pdf": {"metadata": {"CreationDate": None}},
    ".svg": {"metadata": {"Date": None}},
}

_matplotlib_lock = threading.Lock()  # rcParams and the mathtext parser are global
_extra_paths: ContextVar[tuple[Path, ...]] = ContextVar("copies", default=())


def get_colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


@contextmanager
def open_figure(path: Path, size: tuple[float, float] | None = None, layout: Any = None) -> Iterator[Figure]:
    """Yield a new figure, and save it to `path` on exit, in the format of the file extension."""
    settings: Any = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with _matplotlib_lock, matplotlib.rc_context(settings | STYLE):
        warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from", UserWarning)
        figure = Figure(figsize=size, layout=layout)
        yield figure
        dpi = min(DPI, int((MAX_PIXELS / figure.get_size_inches().prod()) ** 0.5))
        for output_path in (path, *_extra_paths.get()):
            figure.savefig(output_path, dpi=dpi, **SAVE_OPTIONS[output_path.suffix.lower()])


@contextmanager
def save_copy_to(path: Path) -> Iterator[None]:
    """Also save the figure opened in this context to `path`, without rebuilding it."""
    with _extra_paths.set((path,)):
        yield


def escape_text(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length`, and escape `$` so that matplotlib renders it literally."""
    return formatting.escape_dollars(formatting.truncate_text(formatting.sanitise_text(text), max_length))


def estimate_text_length(text: str) -> int:
    """Estimate the rendered length of `text` in characters, excluding mathtext markup."""
    return len(re.sub(r"\$.*?\$", lambda match: re.sub(r"(?<=\\)[A-Za-z]+|[$^_{}]", "", match[0]), text))


def format_label(text: str, max_length: int) -> str:
    """Return `text` as mathtext if it contains valid mathtext, or else escaped and truncated."""
    text = formatting.sanitise_text(text)
    if not formatting.MATH_DELIMITER.search(text):
        return escape_text(text.replace(r"\$", "$"), max_length)
    if not formatting.has_unpaired_dollar(text) and len(text) <= MAX_MATHTEXT_LENGTH:
        with suppress(ValueError, RecursionError):
            MathTextParser("path").parse(text)
            return text
    return escape_text(text, max_length)
