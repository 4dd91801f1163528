"""Run independent chains or blocks in parallel threads."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from pgmcli.runtime.resources import CORES_PER_THREAD

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


@contextmanager
def open_thread_mapper(jobs: int) -> Iterator[Mapper]:
    """Yield a `map` over `jobs` threads, which ignore the floating-point errors that proposals cause."""
    with ThreadPoolExecutor(jobs, initializer=partial(np.seterr, all="ignore")) as pool:

        def map_in_threads(task: Callable[[Any], Any], items: Iterable[Any]) -> Iterable[Any]:
            item_list = list(items)

            def run_task(item: Any) -> Any:
                CORES_PER_THREAD.set(math.ceil(jobs / len(item_list)))  # avoids oversubscribing the cores
                return task(item)

            return pool.map(run_task, item_list)

        yield map_in_threads if jobs > 1 else map
