"""Run tasks in a pool of worker processes, and replace workers that exit.

The standard pools fail every task when one process exits, and cannot start inside a Dask worker.
"""

import gc
import importlib
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from pgmcli.runtime.libraries import import_emcee_without_stats

Initialiser = Callable[[], None] | None

MAX_ATTEMPTS = 2
SHUTDOWN_TIMEOUT = 2
STDERR_FD = 2
BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.run_worker(int(sys.argv[1]))"


class WorkerExitError(OSError):
    """The worker process exited on every attempt at one task."""


@dataclass(frozen=True)
class LazyFunction:
    """A reference to function `name` in `module`, which is imported only when it is called."""

    module: str
    name: str

    def __call__(self, task: object) -> Any:
        return getattr(importlib.import_module(self.module), self.name)(task)


class _Worker:
    def __init__(self, initialiser: Initialiser, module: str | None) -> None:
        self.connection, child_connection = Pipe()
        with child_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-c", BOOTSTRAP, str(child_connection.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=STDERR_FD,  # stdout is reserved for JSON
                pass_fds=[child_connection.fileno()],
                start_new_session=True,  # so that only the parent receives SIGINT
            )
            self.connection.send((initialiser, module))

    def send_request(self, request: object) -> tuple[Any, Exception | None]:
        self.connection.send(request)
        while not self.connection.poll(1):
            if self.process.poll() is not None:  # a forked child may keep the connection open
                raise EOFError
        return self.connection.recv()

    def shut_down(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(SHUTDOWN_TIMEOUT)
        self.process.kill()
        assert self.process.stdin
        self.process.stdin.close()
        return self.process.wait()


class WorkerPool:
    """A pool of `count` processes, each of which calls `initialiser` and imports `module` at startup."""

    def __init__(self, count: int, initialiser: Initialiser = None, module: str | None = None) -> None:
        self._initialiser, self._module = initialiser, module
        self._lock, self._is_closed = threading.Lock(), False
        self._workers: list[_Worker] = []
        self._idle_workers: queue.LifoQueue[_Worker] = queue.LifoQueue()
        self.ensure_workers(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
        for worker in self._workers:
            worker.process.terminate()
        for worker in self._workers:
            worker.shut_down()

    def ensure_workers(self, count: int) -> None:
        with self._lock:
            while len(self._workers) < count:
                self._workers.append(_Worker(self._initialiser, self._module))
                self._idle_workers.put(self._workers[-1])

    def run_task[T, R](self, function: Callable[[T], R], task: T) -> R | WorkerExitError:
        """Run `function(task)` in the next idle worker, and re-raise any exception that it raises."""
        worker = self._idle_workers.get()
        try:
            for _ in range(MAX_ATTEMPTS):
                try:
                    result, error = worker.send_request((function, task))
                except EOFError, OSError:
                    status = worker.shut_down()
                    worker = self._replace_worker(worker)
                    continue
                if error:
                    raise error
                return result
            return WorkerExitError(f"the worker process of the fit exited twice, {_describe_exit(status)}")
        finally:
            self._idle_workers.put(worker)

    def map_unordered[T, R](
        self, function: Callable[[T], R], tasks: Iterable[T]
    ) -> Iterator[tuple[T, R | WorkerExitError]]:
        """Yield `(task, result)` in completion order, with at most two pending `tasks` per worker."""
        pending_tasks, executor = iter(tasks), ThreadPoolExecutor(len(self._workers))

        def submit_tasks(count: int) -> dict[Any, T]:
            batch = islice(pending_tasks, count)
            return {executor.submit(self.run_task, function, task): task for task in batch}

        try:
            futures = submit_tasks(2 * len(self._workers))
            while futures:
                for future in wait(futures, return_when=FIRST_COMPLETED).done:
                    yield futures.pop(future), future.result()
                    futures |= submit_tasks(1)
        finally:
            executor.shutdown(wait=False, cancel_futures=True)

    def _replace_worker(self, exited_worker: _Worker) -> _Worker:
        with self._lock:
            if self._is_closed:
                raise WorkerExitError("the worker pool is closed")
            index = self._workers.index(exited_worker)
            self._workers[index] = _Worker(self._initialiser, self._module)
            return self._workers[index]


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "on SIGKILL, possibly for lack of memory"
    if status < 0:
        return f"on signal {-status} ({signal.strsignal(-status)})"
    return f"with exit status {status}"


def run_worker(descriptor: int) -> None:
    """Run the tasks received on the connection `descriptor` until it closes."""
    threading.Thread(target=_exit_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with suppress(KeyboardInterrupt, EOFError, ConnectionError), Connection(descriptor) as connection:
        initialiser, module = connection.recv()
        if initialiser:
            initialiser()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # lets a task clean up its directory
        import_emcee_without_stats()
        if module:
            importlib.import_module(module)
        gc.freeze()  # excludes the imported objects from later collections
        while True:
            connection.send(_execute_task(*connection.recv()))
            gc.collect()  # a model's reference cycles retain its arrays
    os._exit(0)


def _execute_task(function: Callable[[Any], object], task: object) -> tuple[object, Exception | None]:
    try:
        return function(task), None
    except Exception as error:
        error.add_note(traceback.format_exc())
        return None, error


def _exit_with_parent(parent_pipe: int) -> None:
    """Exit when `parent_pipe` closes, which happens however the parent process ends."""
    os.read(parent_pipe, 1)
    os._exit(1)
