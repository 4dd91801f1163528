"""Tests `--scheduler` against a Dask scheduler and workers on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from batches import (
    FUNCTION_SPEC,
    SPEC,
    generate_csv,
    has_exited,
    read_result_files,
    read_rows,
    read_statuses,
    start_pgm,
    start_python,
    wait_for_blocked_process,
    wait_until,
    write_function_modules,
)

from pgmcli.api.batch import cluster as batch_cluster

pytest.importorskip("distributed")
BATCH_COMMAND = ("batch", "spec.yaml", "--no-plots", "--allow-python")


class LoopbackCluster:
    def __init__(self, directory, exit_stack):
        self._directory, self._exit_stack = directory, exit_stack
        scheduler_file = directory / "scheduler.json"
        self.scheduler = self._start_dask(
            "scheduler", "--port", 0, "--scheduler-file", scheduler_file, "--dashboard-address", "127.0.0.1:0"
        )
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().strip().endswith("}"))
        self.address = json.loads(scheduler_file.read_text())["address"]

    def add_worker(self, *options, python_path=()):
        return self._start_dask(
            "worker", self.address, "--dashboard-address", "127.0.0.1:0", *options, python_path=python_path
        )

    def _start_dask(self, *arguments, python_path=()):
        loopback_options = ("--host", "127.0.0.1", "--no-dashboard")
        redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = start_python(
            ["-m", "dask"],
            *arguments,
            *loopback_options,
            python_path=python_path,
            cwd=self._directory,
            start_new_session=True,
            **redirections,
        )
        self._exit_stack.callback(process.wait)
        self._exit_stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        return process


@pytest.fixture
def cluster(tmp_path_factory):
    with ExitStack() as exit_stack:
        yield LoopbackCluster(tmp_path_factory.mktemp("elsewhere"), exit_stack)


def test_threaded_worker_matches_local_results(pgm, write_spec, cluster):
    cluster.add_worker("--nthreads", 2)
    failing_tables = {
        "bad": "x,y\n1,2\n2,oops\n",
        "raises": generate_csv(1, first_x=555),
        "dies": generate_csv(1, first_x=666),
    }
    write_spec(FUNCTION_SPEC, a=generate_csv(1), b=generate_csv(2, 30), **failing_tables)
    write_function_modules()
    files = [f"{name}.csv" for name in ("a", "b", *failing_tables, "gone")]
    remote_command = (*BATCH_COMMAND, *files, "--out", "far", "--scheduler", cluster.address)
    pgm(*remote_command, status=1)
    pgm(*BATCH_COMMAND, *files, "--out", "near", status=1)
    for name in "ab":
        assert read_result_files(f"far/{name}") == read_result_files(f"near/{name}")
    remote_csv = Path("far/batch.csv").read_text()
    assert remote_csv.replace(f"{Path.cwd()}/", "") == Path("near/batch.csv").read_text()
    pgm("predict", "far/a", "--data", "points=b.csv", "--allow-python", "--out", "predicted")
    assert [fit["skipped"] for fit in pgm(*remote_command, "--json", status=1)["fits"][:2]] == [True, True]

    write_spec(SPEC, points="g," + generate_csv(1).replace("\n", "\na,").removesuffix("a,"))
    pgm(*BATCH_COMMAND, "--by", "g", "--out", "groups", "--scheduler", cluster.address)
    assert read_rows("groups/batch.csv")[0]["status"] == "converged"


def test_batch_waits_for_workers_and_retries_after_worker_kill(write_spec, cluster):
    write_spec(FUNCTION_SPEC, a=generate_csv(1), b=generate_csv(2, first_x=777), c=generate_csv(3))
    write_function_modules()
    with start_pgm(
        *BATCH_COMMAND, "a.csv", "b.csv", "c.csv", "--out", "out", "--scheduler", cluster.address
    ) as process:
        try:
            assert "waiting for workers" in process.stderr.readline()
            worker = cluster.add_worker("--nthreads", 1, "--no-nanny")
            fit_pid, parent_pid = wait_for_blocked_process()
            assert parent_pid == worker.pid
            worker.kill()
            wait_until(lambda: has_exited(fit_pid))
            Path("gate").unlink()
            cluster.add_worker("--nthreads", 1, "--no-nanny")
            assert process.wait(120) == 0, process.stderr.read()
        finally:
            process.kill()
    assert read_statuses("out") == dict.fromkeys("abc", "converged")


def test_scheduler_disconnect_aborts_batch(write_spec, cluster):
    write_spec(SPEC, a=generate_csv(1))
    with start_pgm(*BATCH_COMMAND, "a.csv", "--out", "out", "--scheduler", cluster.address) as process:
        try:
            assert "waiting for workers" in process.stderr.readline()
            cluster.scheduler.kill()
            stderr = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 1
    assert "lost the connection to the scheduler" in stderr and "Traceback" not in stderr


def test_worker_package_version_mismatch_is_rejected(pgm, write_spec, cluster, tmp_path_factory):
    stub_directory = tmp_path_factory.mktemp("old")
    (stub_directory / "pgmcli.py").write_text("__version__ = '0.0.1'\n")
    cluster.add_worker("--nthreads", 1, "--no-nanny", python_path=[stub_directory])
    write_spec(SPEC, a=generate_csv(1))
    assert "has pgm 0.0.1" in pgm(*BATCH_COMMAND, "a.csv", "--scheduler", cluster.address, status=2)
    assert not Path("results").exists()


def test_scheduler_python_version_mismatch_is_rejected(pgm, write_spec, cluster, monkeypatch):
    monkeypatch.setattr("pgmcli.api.batch.cluster.PYTHON_VERSION", "3.99")
    write_spec(SPEC, a=generate_csv(1))
    output = pgm(*BATCH_COMMAND, "a.csv", "--scheduler", cluster.address, status=2)
    assert f"the scheduler runs Python 3.{sys.version_info.minor}, but the client runs Python 3.99" in output
    assert not Path("results").exists()


@pytest.mark.parametrize("joins_late", [False, True])
def test_worker_python_mismatch_is_rejected_before_loading_bytecode(
    pgm, write_spec, cluster, monkeypatch, joins_late
):
    def mock_get_versions(client):
        if not joins_late:
            cluster.add_worker("--nthreads", 1, "--no-nanny")
            client.wait_for_workers(1, timeout=120)
        return {"scheduler": {"host": {"python": "3.99.0.final.0"}}}

    def send_and_add_worker(self, task):
        assert joins_late, "a connected worker must be rejected before any fit is sent"
        cluster.add_worker("--nthreads", 1, "--no-nanny")
        return original_send(self, task)

    original_send = batch_cluster.DaskCluster._submit_task
    monkeypatch.setattr(batch_cluster.DaskCluster, "_submit_task", send_and_add_worker)
    monkeypatch.setattr(batch_cluster, "PYTHON_VERSION", "3.99")
    monkeypatch.setattr(batch_cluster, "_make_remote_function", lambda: None)  # fails the fit if it is called
    monkeypatch.setattr("distributed.Client.get_versions", mock_get_versions)
    write_spec(SPEC, a=generate_csv(1))
    output = pgm(*BATCH_COMMAND, "a.csv", "--scheduler", cluster.address, status=2)
    assert f"a worker runs Python 3.{sys.version_info.minor}, but the client runs Python 3.99" in output


def test_tls_without_certificates_is_rejected(pgm, write_spec, cluster):
    write_spec(SPEC, a=generate_csv(1))
    output = pgm(*BATCH_COMMAND, "a.csv", "--scheduler", cluster.address.replace("tcp:", "tls:"), status=2)
    assert "requires TLS certificates" in output and "distributed.comm.tls" in output


def test_unreachable_scheduler_and_missing_dask_are_reported(pgm, write_spec, monkeypatch):
    write_spec(SPEC, a=generate_csv(1))
    monkeypatch.setattr("pgmcli.api.batch.cluster.CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        command = (*BATCH_COMMAND, "a.csv", "--scheduler", f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}")
        assert "cannot reach a scheduler" in pgm(*command, status=2)
        monkeypatch.setitem(sys.modules, "distributed", None)
        assert "pgmcli[dask]" in pgm(*command, status=2)
    assert not Path("results").exists()
