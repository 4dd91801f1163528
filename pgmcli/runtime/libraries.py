"""Import and configure third-party libraries for a run."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, since threads change the summation order and therefore the draws."""
    from threadpoolctl import threadpool_limits

    importlib.import_module("scipy.linalg")  # SciPy bundles a BLAS, which must be loaded to be limited
    with threadpool_limits(1, "blas"):
        yield


def import_emcee_without_stats() -> None:
    """Import emcee, deferring its import of `scipy.stats`, which takes longer than most runs."""
    if "scipy.stats" in sys.modules or "emcee" in sys.modules:
        return
    sys.modules["scipy.stats"] = None  # type: ignore[assignment]
    try:
        from emcee.moves import kde
    finally:
        del sys.modules["scipy.stats"]
    kde.gaussian_kde = _make_gaussian_kde


def _make_gaussian_kde(*args: Any, **kwargs: Any) -> Any:
    from scipy.stats import gaussian_kde

    return gaussian_kde(*args, **kwargs)
