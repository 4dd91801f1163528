"""Runs the fits of a batch on a Dask cluster, for `--scheduler`."""

import logging
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from typing import Any, Self
from uuid import uuid4

from pgmcli import __version__
from pgmcli.api.batch.output import commit_remote_results
from pgmcli.api.batch.records import FIT_MODULE, FitTask, TaskResult, make_failure_result
from pgmcli.api.batch.transfer import build_payload
from pgmcli.errors import InputError, Location
from pgmcli.runtime.processes import Initialiser, LazyFunction, WorkerExitError, WorkerPool

LOCATION = Location("--scheduler")
CONNECT_TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS = 10, 2
EXTRA_QUEUED_TASKS = 8  # beyond two per thread, so that an adaptive cluster scales up
DASK_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1TB"}  # scatter is lost with a worker
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
# Bytecode crashes a different Python version, and a worker can join at any time. So each task is this source
# text, which unpickles `function` only on a matching worker, and returns its version and the result.
WORKER_EXPRESSION = """(
    version := "%d.%d" % __import__("sys").version_info[:2],
    __import__("pickle").loads(function)(pgm_version, packed) if version == python_version else None,
)"""
TLS_HINT = "set `ca-file`, `client.cert` and `client.key` under `distributed.comm.tls` in Dask's config"


class DaskCluster:
    """A connection to a Dask scheduler. `local_workers` determine which fits need no sampling."""

    def __init__(
        self, address: str, local_workers: WorkerPool, prepare_worker: Initialiser, log: Callable[[str], None]
    ) -> None:
        self._address, self._log = address, log
        self._local_workers, self._prepare_worker = local_workers, prepare_worker
        self._is_waiting = False

    def __enter__(self) -> Self:
        try:
            import cloudpickle
            import dask
            from distributed import Client
        except ImportError:
            hint = "install it with `pip install 'pgmcli[dask]'`"
            raise InputError("`--scheduler` requires Dask", LOCATION, hint) from None
        self._pickled_function = cloudpickle.dumps(_make_remote_function())
        with ExitStack() as cleanup:
            cleanup.enter_context(dask.config.set(DASK_CONFIG))
            cleanup.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.ERROR)  # Dask's loggers print tracebacks when the scheduler disconnects
            try:
                self._client = Client(self._address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            except TypeError as error:  # how Dask reports a missing SSL context
                if "ssl_context" not in str(error):
                    raise
                raise InputError(f"`{self._address}` requires TLS certificates", LOCATION, TLS_HINT) from None
            except (OSError, ValueError, RuntimeError, ImportError) as error:
                hint = "specify the address that `dask scheduler` prints, such as tcp://10.0.0.1:8786"
                message = f"cannot reach a scheduler at `{self._address}`: {error}"
                raise InputError(message, LOCATION, hint) from None
            cleanup.callback(self._close_client)
            versions: Any = self._client.get_versions()
            scheduler_version = versions["scheduler"]["host"]["python"]
            _check_python_version("the scheduler", ".".join(scheduler_version.split(".")[:2]))
            namespace = self._build_namespace(None)
            for reply in self._client.run(eval, WORKER_EXPRESSION, namespace, on_error="ignore").values():
                _unpack_reply(reply)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def run_tasks(self, tasks: Iterable[FitTask]) -> Iterator[tuple[FitTask, TaskResult]]:
        pending_tasks: dict[Any, FitTask] = {}
        thread_count = 0
        for task in tasks:
            submission = self._submit_task(task)
            if isinstance(submission, TaskResult):
                yield task, submission
                continue
            pending_tasks[submission] = task
            while len(pending_tasks) >= 2 * thread_count + EXTRA_QUEUED_TASKS:
                thread_count = self._count_threads()
                if len(pending_tasks) >= 2 * thread_count + EXTRA_QUEUED_TASKS:
                    yield from self._collect_completed(pending_tasks)
        while pending_tasks:
            self._count_threads()
            yield from self._collect_completed(pending_tasks)

    def _submit_task(self, task: FitTask) -> Any:
        """Submit `task` and return its future, or return its result if it needs no sampling."""
        if (task.diagnostics or task.output_directory.exists()) and (result := self._resolve_task(task)):
            return result
        try:
            payload = pickle.dumps(build_payload(task, self._prepare_worker))
        except (InputError, OSError) as error:
            return self._resolve_task(task) or make_failure_result(error)  # prefer a local fit's message
        namespace = self._build_namespace(payload)
        return self._client.submit(eval, WORKER_EXPRESSION, namespace, key=f"pgm_fit-{uuid4()}")

    def _build_namespace(self, payload: bytes | None) -> dict[str, object]:
        """Return the variables of `WORKER_EXPRESSION`. With no `payload`, a worker only reports versions."""
        versions = {"python_version": PYTHON_VERSION, "pgm_version": __version__}
        return {"function": self._pickled_function, **versions, "packed": payload}

    def _resolve_task(self, task: FitTask) -> TaskResult | None:
        result = self._local_workers.run_task(LazyFunction(FIT_MODULE, "resolve_without_sampling"), task)
        return make_failure_result(result) if isinstance(result, WorkerExitError) else result

    def _count_threads(self) -> int:
        if self._client.status != "running":
            raise self._make_connection_error()
        thread_count = sum(self._client.nthreads().values())
        if not thread_count and not self._is_waiting:
            self._log(f"waiting for workers; start some with `dask worker {self._address}`")
        self._is_waiting = not thread_count
        return thread_count

    def _collect_completed(self, pending_tasks: dict[Any, FitTask]) -> Iterator[tuple[FitTask, TaskResult]]:
        from distributed import wait

        with suppress(TimeoutError, CancelledError), self._client.as_current():
            wait(list(pending_tasks), POLL_INTERVAL_SECONDS, "FIRST_COMPLETED")
        for future in [future for future in pending_tasks if future.done()]:
            task = pending_tasks.pop(future)
            yield task, self._receive_result(task, future)

    def _receive_result(self, task: FitTask, future: Any) -> TaskResult:
        from distributed import KilledWorker

        try:
            reply = future.result()
        except KilledWorker:
            message = f"every Dask worker that ran the fit `{task.name}` died"
            return make_failure_result(WorkerExitError(message))
        except CancelledError:
            raise self._make_connection_error() from None
        except Exception as error:
            return make_failure_result(error)
        payload = _unpack_reply(reply)
        try:
            response = pickle.loads(payload)
            if response.files:
                commit_remote_results(task, response.files)
        except (InputError, OSError) as error:
            return make_failure_result(error)
        return response.result

    def _make_connection_error(self) -> OSError:
        hint = "rerun the command to run the remaining fits"
        return OSError(f"lost the connection to the scheduler at `{self._address}`; {hint}")

    def _close_client(self) -> None:
        with suppress(OSError):
            self._client.close(POLL_INTERVAL_SECONDS)


def _unpack_reply(reply: tuple[str, Any]) -> Any:
    """Return the payload of `reply`, rejecting a worker with a different Python or pgm version."""
    python_version, result = reply
    _check_python_version("a worker", python_version)
    pgm_version, payload = result
    if pgm_version != __version__:
        actual = f"pgm {pgm_version}" if pgm_version else "no pgm"
        message = f"a worker has {actual}, but the client has pgm {__version__}"
        raise InputError(message, LOCATION, f"install pgm {__version__} on every worker")
    return payload


def _check_python_version(process_name: str, version: str) -> None:
    if version != PYTHON_VERSION:
        message = f"{process_name} runs Python {version}, but the client runs Python {PYTHON_VERSION}"
        hint = f"start the scheduler and every worker with Python {PYTHON_VERSION}"
        raise InputError(message, LOCATION, hint)


def _make_remote_function() -> Callable[[str, bytes | None], tuple[str | None, bytes | None]]:
    """Return a nested function, pickled by value so that it loads with any pgm version or none."""

    def run_remote_fit(expected_version: str, payload: bytes | None) -> tuple[str | None, bytes | None]:
        try:
            from pgmcli import __version__ as version
        except ImportError:
            return None, None
        if version != expected_version or payload is None:
            return version, None
        from pgmcli.api.batch.transfer import run_payload

        return version, run_payload(payload)

    return run_remote_fit
