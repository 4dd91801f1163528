"""Replaces the results in a directory atomically, so that an interruption never mixes two runs.

Files are written to a staging directory. Renaming it to `READY_DIRECTORY` is the commit point: before it the
old results remain valid, and after it any process can complete the commit.
"""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from pgmcli.errors import InputError, Location, format_names

RUN_JSON = "run.json"
SPEC_YAML = "spec.yaml"
DONE_FILE = "done"
STAGING_DIRECTORY = ".pgm-staging"
READY_DIRECTORY = ".pgm-ready"
LOCK_FILE = ".pgm-lock"
LOCK_TIMEOUT_SECONDS = 0.5  # reclaiming a stale lock file takes a second attempt
LOCKED_MESSAGE = "another run is writing to the output directory"
INVOCATION_FILE = ".pgm-invocation"  # identifies an interrupted first run, which has no run.json
# NFS gives EBADF, because its exclusive lock needs a descriptor that is open for writing.
FLOCK_UNSUPPORTED = {errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF, errno.EINVAL}
WRITER_ID = "pgm"  # distinguishes another program's run.json, whose `files` pgm must not delete


def read_run_json(directory: Path) -> dict[str, Any] | None:
    """Return the content of run.json in `directory`, or None unless pgm wrote it."""
    try:
        content = json.loads((directory / RUN_JSON).read_bytes())
    except FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError:
        return None
    match content:
        case {"written_by": writer, "files": list(names)} if writer == WRITER_ID:
            return content | {"files": [name for name in names if isinstance(name, str)]}
    return None


def recover_commit(directory: Path) -> None:
    """Complete a commit in `directory` that was interrupted, before the results are read."""
    if (directory / READY_DIRECTORY).is_dir():
        with ExitStack() as cleanup:
            results_directory = ResultsDirectory(directory, ())
            results_directory._acquire_lock(cleanup)
            results_directory._complete_commit()


class ResultsDirectory:
    """A context manager that locks an output directory for one command.

    `file_names` are the files that the command may write, and `input_paths` those that it reads. `invocation`
    is recorded in run.json.
    """

    def __init__(
        self,
        path: Path | str,
        file_names: Iterable[str],
        command: str = "run",
        input_paths: Iterable[Path] = (),
        invocation: Mapping[str, Any] | None = None,
    ) -> None:
        self._invocation = invocation
        self.path, self._command, self._input_paths = Path(path), command, list(input_paths)
        self.staging_path = self.path / STAGING_DIRECTORY
        self._ready_path = self.path / READY_DIRECTORY
        self._file_names = {*file_names, RUN_JSON, DONE_FILE}

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            try:
                self._create_directories(cleanup)
                self._acquire_lock(cleanup)
                self._complete_commit()
                self._check_replaceable()
                self._check_overwrite(self._file_names)
                shutil.rmtree(self.staging_path, ignore_errors=True)  # left by a killed run
                cleanup.callback(shutil.rmtree, self.staging_path, ignore_errors=True)
                self.staging_path.mkdir()
                self._begin_run()
                if self._invocation and not (self.path / RUN_JSON).exists():
                    cleanup.callback(self._remove_unused_invocation)
                    (self.staging_path / INVOCATION_FILE).write_text(json.dumps(self._invocation))
                    (self.staging_path / INVOCATION_FILE).replace(self.path / INVOCATION_FILE)
            except PermissionError as error:
                raise self._make_error(f"no permission to write to `{self.path}`") from error
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._complete_commit()  # Ctrl-C may have interrupted the commit

    def commit(self, run_json: Mapping[str, Any], is_done: bool) -> dict[str, Any]:
        """Replace the results with the staged files. Return `run_json` with the file list added."""
        metadata_names = {RUN_JSON, DONE_FILE} if is_done else {RUN_JSON}
        file_names = {file.name for file in self.staging_path.iterdir()} | metadata_names
        content = {**run_json, "command": self._command, "written_by": WRITER_ID, "files": sorted(file_names)}
        if self._invocation:
            content["invocation"] = self._invocation
        text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)
        (self.staging_path / RUN_JSON).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
        if is_done:
            (self.staging_path / DONE_FILE).touch()
        self._check_overwrite(file_names)  # a file may have been created during sampling
        self.staging_path.rename(self._ready_path)
        self._complete_commit()
        return content

    def _begin_run(self) -> None:
        """Remove the `done` marker, which is the first modification of the existing results."""
        (self.path / DONE_FILE).unlink(missing_ok=True)

    def _remove_unused_invocation(self) -> None:
        """Remove the invocation file, unless there are checkpoints or finished fits of a batch."""
        if all(path.name in (INVOCATION_FILE, LOCK_FILE, STAGING_DIRECTORY) for path in self.path.iterdir()):
            (self.path / INVOCATION_FILE).unlink(missing_ok=True)

    def _create_directories(self, cleanup: ExitStack) -> None:
        for directory in (*reversed(self.path.parents), self.path):
            try:
                if not directory.is_dir():
                    directory.mkdir()
                    cleanup.callback(_remove_if_empty, directory)
            except FileExistsError:
                if not directory.is_dir():  # otherwise a concurrent run has just created it
                    message = f"`{directory}` is a file, but the results require a directory"
                    raise self._make_error(message) from None

    def _acquire_lock(self, cleanup: ExitStack) -> None:
        """Lock the directory with `flock`, which needs no file and is released when the process exits."""
        descriptor = os.open(self.path, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            cleanup.pop_all()  # the other run now owns the directory, even if this process created it
            os.close(descriptor)
            raise self._make_error(LOCKED_MESSAGE, "wait for it to finish") from None
        except OSError as error:
            if error.errno not in FLOCK_UNSUPPORTED:
                raise
            self._acquire_lock_file(cleanup)

    def _acquire_lock_file(self, cleanup: ExitStack) -> None:
        """Lock a file system without `flock`. The lock of a dead process on this host is reclaimed."""
        from filelock import SoftFileLock, Timeout

        try:
            cleanup.enter_context(SoftFileLock(self.path / LOCK_FILE, timeout=LOCK_TIMEOUT_SECONDS))
        except Timeout:
            hint = f"wait for it to finish, delete `{LOCK_FILE}` if it was killed on another host"
            raise self._make_error(LOCKED_MESSAGE, hint) from None

    def _list_managed_files(self) -> set[str]:
        """Return the files that run.json lists, ignoring any name that is not in this directory."""
        if (run_json := read_run_json(self.path)) is None:
            return set()
        listed_names = {*run_json["files"], RUN_JSON, DONE_FILE}
        return {file.name for file in self.path.iterdir() if file.name in listed_names and file.is_file()}

    def _check_replaceable(self) -> None:
        managed_paths = [self.path / name for name in sorted(self._list_managed_files())]
        if not managed_paths:
            return
        command = (read_run_json(self.path) or {}).get("command", self._command)
        if command != self._command:
            message = f"`{self.path}` contains the output of `pgm {command}`, which would be overwritten"
            raise self._make_error(message)
        input_paths = [path for path in self._input_paths if path.exists()]
        if names := [file.name for file in managed_paths if any(map(file.samefile, input_paths))]:
            message = f"the results would replace {format_names(names)}, which `pgm {self._command}` reads"
            raise self._make_error(message)

    def _check_overwrite(self, names: Iterable[str]) -> None:
        unmanaged_names = set(names) - self._list_managed_files()
        if files := sorted(name for name in unmanaged_names if os.path.lexists(self.path / name)):
            message = f"the results would overwrite {format_names(files)}, which pgm has no record of writing"
            raise self._make_error(message, "move the file" if len(files) == 1 else "move the files")

    def _complete_commit(self) -> None:
        """Delete all old files, then move in the new ones. This can be restarted after any step."""
        if not self._ready_path.is_dir():
            return
        new_names = [file.name for file in self._ready_path.iterdir()]
        if RUN_JSON in new_names:
            self._check_overwrite(new_names)
            old_names = self._list_managed_files()
            for name in sorted(old_names, key=lambda name: (name == RUN_JSON, name != DONE_FILE, name)):
                (self.path / name).unlink()
        for name in sorted(new_names, key=lambda name: (name == DONE_FILE, name == RUN_JSON, name)):
            (self._ready_path / name).replace(self.path / name)
        (self.path / INVOCATION_FILE).unlink(missing_ok=True)
        self._ready_path.rmdir()

    def _make_error(self, message: str, hint: str = "") -> InputError:
        out_hint = "specify another directory with {option}"
        hint = f"{hint}, or {out_hint}" if hint else out_hint
        return InputError(message, Location(str(self.path)), hint, option="out")


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
