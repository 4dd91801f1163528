import errno
import itertools
import json
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from pgmcli.errors import InputError
from pgmcli.results.directory import LOCK_FILE, ResultsDirectory

FILE_NAMES = ("a.csv", "b.csv", "c.csv")

# The script sends a signal to its own process just before its n-th file system modification.
INTERRUPTED_RUN_SCRIPT = """
import itertools, os, runpy, sys

# `run_path` avoids importing NumPy.
ResultsDirectory = runpy.run_path("pgmcli/results/directory.py")["ResultsDirectory"]
path, signal_number, signal_step = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
step_counter = itertools.count()

def send_signal_at_step(event, arguments):
    is_modification = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
    is_creation = event == "open" and arguments[2] & os.O_CREAT
    if (is_modification or is_creation) and next(step_counter) == signal_step:
        os.kill(os.getpid(), signal_number)

sys.addaudithook(send_signal_at_step)
with ResultsDirectory(path, ["a.csv", "b.csv", "c.csv"]) as directory:
    for name in ("b.csv", "c.csv"):
        (directory.staging_path / name).write_text("new")
    directory.commit({"title": "new"}, is_done=True)
"""


def write_run(path, title, file_names=("a.csv", "b.csv"), is_done=True):
    with ResultsDirectory(path, FILE_NAMES) as directory:
        for name in file_names:
            (directory.staging_path / name).write_text(title)
        return directory.commit({"title": title}, is_done)


def read_contents(path):
    return {
        file.name: json.loads(file.read_text())["title"] if file.name == "run.json" else file.read_text()
        for file in path.iterdir()
        if file.is_file()
    }


def list_entries(path):
    return sorted(file.name for file in path.iterdir())


def test_rerun_removes_stale_outputs_and_preserves_user_files(tmp_path):
    write_run(tmp_path, "old")
    (tmp_path / "notes.txt").write_text("mine")
    metadata = write_run(tmp_path, "new", ["b.csv", "c.csv"])
    assert metadata == json.loads((tmp_path / "run.json").read_text())
    assert metadata["files"] == ["b.csv", "c.csv", "done", "run.json"]
    assert list_entries(tmp_path) == ["b.csv", "c.csv", "done", "notes.txt", "run.json"]
    assert (tmp_path / "b.csv").read_text() == "new"
    assert all(
        (tmp_path / "done").stat().st_mtime >= (tmp_path / name).stat().st_mtime for name in metadata["files"]
    )


def test_done_file_is_removed_on_entry_and_written_only_on_success(tmp_path):
    write_run(tmp_path, "old")
    with ResultsDirectory(tmp_path, FILE_NAMES):
        assert not (tmp_path / "done").exists()
    assert list_entries(tmp_path) == ["a.csv", "b.csv", "run.json"]
    write_run(tmp_path, "failed", is_done=False)
    assert list_entries(tmp_path) == ["a.csv", "b.csv", "run.json"]


def test_exit_without_commit_removes_only_created_directories(tmp_path):
    (tmp_path / "results").mkdir()
    with (
        pytest.raises(OSError, match="full"),
        ResultsDirectory(tmp_path / "results/a/b", FILE_NAMES) as directory,
    ):
        (directory.staging_path / "a.csv").write_text("half")
        raise OSError("the disk is full")
    assert list_entries(tmp_path / "results") == []


@pytest.mark.parametrize("subdirectory", ["", "results"])
def test_file_in_output_directory_path_is_rejected(tmp_path, subdirectory):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(InputError, match="is a file"):
        write_run(tmp_path / "out" / subdirectory, "new")
    assert read_contents(tmp_path) == {"out": "mine"}


def test_conflicting_user_file_is_rejected_before_any_write(tmp_path):
    write_run(tmp_path, "old")
    (tmp_path / "c.csv").write_text("mine")
    initial_state = list_entries(tmp_path), read_contents(tmp_path)
    with pytest.raises(InputError, match=r"overwrite `c\.csv`"):
        write_run(tmp_path, "new")
    assert (list_entries(tmp_path), read_contents(tmp_path)) == initial_state


def test_file_created_during_run_is_not_overwritten(tmp_path):
    with ResultsDirectory(tmp_path, FILE_NAMES) as directory:
        (directory.staging_path / "a.csv").write_text("new")
        (tmp_path / "a.csv").write_text("mine")
        with pytest.raises(InputError, match="overwrite"):
            directory.commit({}, is_done=True)
    assert read_contents(tmp_path) == {"a.csv": "mine"}


@pytest.mark.parametrize("file_content", [b"", b"\xff", b"[]", b'{"format": 1, "files": ["a.csv"]}'])
def test_unrecognised_run_json_is_not_overwritten(tmp_path, file_content):
    (tmp_path / "run.json").write_bytes(file_content)
    with pytest.raises(InputError, match=r"overwrite `run\.json`"):
        write_run(tmp_path, "new")


def test_manifest_paths_outside_directory_are_not_deleted(tmp_path):
    metadata = write_run(tmp_path / "out", "old")
    (tmp_path / "mine").touch()
    metadata["files"] += ["../mine", str(tmp_path / "mine"), None]
    (tmp_path / "out/run.json").write_text(json.dumps(metadata))
    write_run(tmp_path / "out", "new")
    assert (tmp_path / "mine").exists()


def test_locked_directory_is_rejected_and_unmodified(tmp_path):
    with ResultsDirectory(tmp_path, FILE_NAMES) as first_run:
        (first_run.staging_path / "a.csv").write_text("first")
        with pytest.raises(InputError, match="another run"):
            write_run(tmp_path, "second")
        first_run.commit({"title": "first"}, is_done=False)
    assert read_contents(tmp_path) == {"a.csv": "first", "run.json": "first"}


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_commit_is_atomic_under_signal_at_any_step(tmp_path, signal_number):
    old_files = {"a.csv": "old", "b.csv": "old", "run.json": "old"}
    new_files = {"b.csv": "new", "c.csv": "new", "run.json": "new"}
    recovered_states = []
    for step in itertools.count():
        path = tmp_path / str(step)
        write_run(path, "old")
        command = [sys.executable, "-c", INTERRUPTED_RUN_SCRIPT, path, str(int(signal_number)), str(step)]
        exit_status = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True).returncode
        assert exit_status in (0, -signal_number)

        remaining_files = read_contents(path)
        has_done_file = remaining_files.pop("done", None) is not None
        assert remaining_files.items() <= old_files.items() or remaining_files.items() <= new_files.items()
        if has_done_file or signal_number == signal.SIGINT:
            assert remaining_files in (old_files, new_files)

        with ResultsDirectory(path, FILE_NAMES):
            pass
        assert list_entries(path) in (sorted(old_files), sorted(new_files))
        recovered_states.append(read_contents(path))
        if exit_status == 0:
            break
    assert [state for state, _ in itertools.groupby(recovered_states)] == [old_files, new_files]
    assert recovered_states.count(new_files) > 5


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS, errno.EBADF])
def test_lock_file_is_used_without_flock(tmp_path, monkeypatch, error_number):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(error_number, "unsupported")))
    with ResultsDirectory(tmp_path, FILE_NAMES) as first_run:
        (first_run.staging_path / "a.csv").write_text("first")
        with pytest.raises(InputError, match="another run"):
            write_run(tmp_path, "second")
        first_run.commit({"title": "first"}, is_done=False)
    assert read_contents(tmp_path) == {"a.csv": "first", "run.json": "first"}


def test_stale_lock_file_is_reclaimed(tmp_path, monkeypatch):
    script = (
        "import os, sys, filelock; lock = filelock.SoftFileLock(sys.argv[1]); lock.acquire(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / LOCK_FILE], check=True)
    assert (tmp_path / LOCK_FILE).exists()
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOLCK, "unsupported")))
    write_run(tmp_path, "new", is_done=False)
    assert read_contents(tmp_path) == {"a.csv": "new", "b.csv": "new", "run.json": "new"}
