"""Display a progress bar on standard error if it is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pgmcli.report.text.formatting import sanitise_text

ProgressCallback = Callable[[str, float | None], None]


@contextmanager
def show_progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback `(stage, fraction)` for a transient bar. A `None` fraction is indeterminate."""
    console = None
    if sys.stderr.isatty():  # avoids importing rich otherwise
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        console = Console(stderr=True)

    if console is None or not console.is_interactive:
        yield lambda stage, fraction: None
        return

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    # by default rich redirects standard output to its console, which is standard error
    progress = Progress(*columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False)
    progress.add_task("", total=None)
    (task,) = progress.tasks

    def update_progress(stage: str, fraction: float | None) -> None:
        # Progress.update cannot reset `total` to None, and stops the timer at 100%
        task.description = sanitise_text(stage)
        task.completed = fraction or 0.0
        task.total = None if fraction is None else 1.0

    with progress:
        yield update_progress
