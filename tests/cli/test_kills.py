"""Sends signals to a subprocess at times spread over its run. KILLS sets the number of trials."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pgmcli.results.directory import recover_commit
from pgmcli.results.resume import CHECKPOINT_DIRECTORY, IDENTITY_KEY

SPEC = Path(__file__).parents[2] / "specs" / "outliers.yaml"
KILL_COUNT = int(os.environ.get("KILLS", 6))
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
# Checkpoint as often as possible, so that signals also arrive during checkpoint writes.
LAUNCHER_SOURCE = """
from pgmcli.cli import main
from pgmcli.cli.startup import configure_process
configure_process()
from pgmcli.runtime import checkpoints
checkpoints.SAVE_INTERVAL_SECONDS = checkpoints.MIN_SAVED_SECONDS = 0
checkpoints.PERIODIC_BYTE_RATE = checkpoints.FINAL_BYTE_RATE = 1e12
main()
"""
RERUN_OPTIONS = ("--seed", "1", "--ess", "30000")


def start_run(output_directory, *options, **popen_options):
    command = [
        sys.executable,
        "-c",
        LAUNCHER_SOURCE,
        "run",
        SPEC,
        "--no-plots",
        "--out",
        output_directory,
        *options,
    ]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **popen_options
    )


def wait_for_exit(process):
    stderr = process.communicate(timeout=120)[1]
    assert "Traceback" not in stderr
    return process.returncode, stderr


def wait_for_startup(process, output_directory):
    """Wait until `process` exits or writes its first file, the identity, to `output_directory`."""
    identity_path = output_directory / CHECKPOINT_DIRECTORY / IDENTITY_KEY
    while process.poll() is None and not identity_path.exists():
        time.sleep(0.002)


def read_results(output_directory):
    run_record = json.loads((output_directory / "run.json").read_text())
    assert {file.name for file in output_directory.glob("[!.]*")} - {"done", "notes.txt"} == set(
        run_record["files"]
    ) - {"done"}
    names = [name for name in run_record["files"] if name.endswith((".csv", ".yaml", ".nc"))]
    return run_record["seed"], {name: (output_directory / name).read_bytes() for name in names}


@pytest.fixture(scope="module")
def reference_runs(tmp_path_factory):
    """Return the directories of two uninterrupted runs, and the second run's duration in seconds."""
    old_directory, new_directory = (tmp_path_factory.mktemp(name) / "out" for name in ("old", "new"))
    assert wait_for_exit(start_run(old_directory))[0] == 0
    shutil.rmtree(old_directory / CHECKPOINT_DIRECTORY)
    (old_directory / "notes.txt").write_text("mine")
    wait_for_startup(process := start_run(new_directory, *RERUN_OPTIONS), new_directory)
    start_time = time.monotonic()
    assert wait_for_exit(process)[0] == 0
    return old_directory, new_directory, time.monotonic() - start_time


@pytest.mark.parametrize("trial_index", range(KILL_COUNT))
def test_kill_leaves_consistent_results_and_resume_matches_reference(reference_runs, tmp_path, trial_index):
    (old_directory, new_directory, duration), output_directory, signal_number = (
        reference_runs,
        tmp_path / "out",
        SIGNALS[trial_index % 3],
    )
    shutil.copytree(old_directory, output_directory)
    wait_for_startup(process := start_run(output_directory, *RERUN_OPTIONS), output_directory)
    time.sleep(duration * (trial_index + random.Random(trial_index).random()) / KILL_COUNT)
    process.send_signal(signal_number)
    status, _ = wait_for_exit(process)
    assert status in (0, -signal_number, 128 + signal_number)
    recover_commit(output_directory)
    assert read_results(output_directory) in (read_results(old_directory), read_results(new_directory))
    assert not (output_directory / "done").exists() or read_results(output_directory) == read_results(
        new_directory
    )
    assert wait_for_exit(start_run(output_directory, *RERUN_OPTIONS, "--resume"))[0] == 0
    assert read_results(output_directory) == read_results(new_directory)
    assert (output_directory / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("max_bytes", [100, 200_000, 6_000_000])
def test_write_failure_preserves_previous_results(reference_runs, tmp_path, max_bytes):
    (old_directory, new_directory, _), output_directory = reference_runs, tmp_path / "out"
    shutil.copytree(old_directory, output_directory)
    process = start_run(
        output_directory,
        *RERUN_OPTIONS,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes,) * 2),
    )
    status, stderr = wait_for_exit(process)
    assert (status, "too large" in stderr, "internal error" in stderr) == (1, True, False)
    assert read_results(output_directory) == read_results(old_directory)
    assert not (output_directory / "done").exists()
    if max_bytes > 100:
        assert wait_for_exit(start_run(output_directory, *RERUN_OPTIONS, "--resume"))[0] == 0
        assert read_results(output_directory) == read_results(new_directory)


def test_concurrent_run_into_locked_directory_is_rejected(tmp_path):
    output_directory = tmp_path / "out"
    wait_for_startup(first_process := start_run(output_directory, "--ess", "1e7"), output_directory)
    try:
        first_process.send_signal(signal.SIGSTOP)
        status, stderr = wait_for_exit(start_run(output_directory, "--resume"))
    finally:
        first_process.kill()
        wait_for_exit(first_process)
    assert (status, "another run is writing" in stderr) == (2, True)


def test_signal_during_finaliser_terminates_process():
    script = """
import signal, time, weakref
from pgmcli.cli.startup import configure_process
configure_process()
weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
time.sleep(60)
"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=30).stderr
    assert stderr.endswith("Terminated\n") and "ignored" not in stderr
