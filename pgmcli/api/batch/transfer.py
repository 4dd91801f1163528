"""Packages a fit with copies of its input files, for a worker with no shared file system."""

import json
import pickle
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pgmcli.api.batch.records import FitTask, TaskResult, make_failure_result
from pgmcli.api.batch.tasks import load_valid_spec
from pgmcli.results.directory import RUN_JSON
from pgmcli.runtime.processes import Initialiser, WorkerExitError, WorkerPool
from pgmcli.spec.records import Spec

_pool_lock = threading.Lock()
_thread_ids: set[int] = set()  # the Dask worker's threads that have run a fit


@dataclass(frozen=True)
class TaskPayload:
    task: FitTask
    prepare_worker: Initialiser
    paths: Mapping[tuple[str, str], Path]  # absolute, keyed by the kind and name of the spec entry
    files: Mapping[Path, bytes]
    previous_results: Mapping[str, bytes]  # the files of the results directory, for `--resume`


@dataclass(frozen=True)
class TaskResponse:
    result: TaskResult
    files: Mapping[str, bytes]


def build_payload(task: FitTask, prepare_worker: Initialiser) -> TaskPayload:
    from pgmcli.frontend.user_functions import list_code_files

    spec = load_valid_spec(task.spec, task.overrides)
    paths = {
        (kind, source.name): path.parent.resolve() / path.name  # a symlink's suffix determines the format
        for source in spec.data.values()
        for kind, path in (("file", source.path), ("mask", source.mask_path))
        if path and not (task.group and source.name == task.table_name)
    }
    code_paths = {("function", name): function.path.resolve() for name, function in spec.functions.items()}
    code_files = [file for path in code_paths.values() for file in list_code_files(path)]
    previous_paths = task.output_directory.glob("*") if task.resume else ()
    previous_results = {path.name: path.read_bytes() for path in previous_paths if path.is_file()}
    files = {path: path.read_bytes() for path in {*paths.values(), *code_files}}
    return TaskPayload(task, prepare_worker, paths | code_paths, files, previous_results)


def run_payload(pickled_payload: bytes) -> bytes:
    """Run the fit in `pickled_payload` from a Dask worker thread, and return the pickled response.

    The fit runs in a subprocess, so threads share no state and a crash does not kill the worker.
    """
    payload: TaskPayload = pickle.loads(pickled_payload)
    with _pool_lock:
        workers = _get_worker_pool(payload.prepare_worker)
        _thread_ids.add(threading.get_ident())
        workers.ensure_workers(len(_thread_ids))
    with TemporaryDirectory(prefix="pgm-") as temp_directory:
        response = workers.run_task(partial(_run_in_directory, Path(temp_directory).resolve()), payload)
    if isinstance(response, WorkerExitError):
        response = TaskResponse(make_failure_result(response), {})
    return pickle.dumps(response)


@cache
def _get_worker_pool(prepare_worker: Initialiser) -> WorkerPool:
    """Return the process pool, which is cached for the lifetime of the Dask worker."""
    return WorkerPool(0, prepare_worker)


def _run_in_directory(temp_directory: Path, payload: TaskPayload) -> TaskResponse:
    from pgmcli.api.batch.fit import run_task

    mirror_root, directory = temp_directory / "files", temp_directory / "results"

    def get_mirror_path(path: Path) -> Path:
        return mirror_root / path.relative_to(path.anchor)

    copies = {get_mirror_path(path): content for path, content in payload.files.items()}
    copies |= {directory / name: content for name, content in payload.previous_results.items()}
    for path, content in copies.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    paths = {key: get_mirror_path(path) for key, path in payload.paths.items()}
    task = replace(payload.task, output_directory=directory, jobs=1)
    result = run_task(task, partial(_relocate_spec, paths))
    messages = [message.replace(str(mirror_root), "") for message in result.failures]
    messages = [message.replace(str(directory), str(payload.task.output_directory)) for message in messages]
    result = replace(result, failures=tuple(messages))
    if not result.has_results:
        return TaskResponse(result, {})
    if any(kind == "function" for kind, _ in paths):
        _restore_function_paths(directory / "posterior.nc", payload.paths)
    file_names = json.loads((directory / RUN_JSON).read_bytes())["files"]
    return TaskResponse(result, {name: (directory / name).read_bytes() for name in file_names})


def _relocate_spec(paths: Mapping[tuple[str, str], Path], spec: Spec) -> Spec:
    data = {
        name: replace(source, path=paths.get(("file", name)), mask_path=paths.get(("mask", name)))
        for name, source in spec.data.items()
    }
    functions = {name: replace(entry, path=paths["function", name]) for name, entry in spec.functions.items()}
    return replace(spec, data=data, functions=functions)


def _restore_function_paths(netcdf_path: Path, paths: Mapping[tuple[str, str], Path]) -> None:
    """Record the original function `paths` in `netcdf_path`, for `predict` and `compare` to load."""
    import h5py

    with h5py.File(netcdf_path, "r+") as file:
        functions: dict[str, dict[str, Any]] = json.loads(file.attrs["functions"])
        for name, entry in functions.items():
            entry["path"] = str(paths["function", name])
        file.attrs["functions"] = json.dumps(functions)
