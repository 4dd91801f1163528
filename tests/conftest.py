import json
import signal
import textwrap

import pytest
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the thread limit below applies to it)
from click.testing import CliRunner
from threadpoolctl import threadpool_limits

from pgmcli.cli import pgm as command
from pgmcli.frontend import load_model
from pgmcli.spec.records import Overrides


@pytest.fixture(scope="session", autouse=True)
def limit_blas_thread_count():
    """Limit BLAS to one thread, as the CLI does: spin-waiting on a busy core slows small products."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session", autouse=True)
def restore_sigint_handler():
    """Restore the SIGINT handler: background jobs ignore SIGINT, and subprocesses would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def write_spec(tmp_path, monkeypatch):
    """Return a function that writes `spec` and CSV `tables` into a temporary working directory."""
    monkeypatch.chdir(tmp_path)

    def write_spec(spec, **tables):
        for name, text in tables.items():
            (tmp_path / f"{name}.csv").write_text(textwrap.dedent(text).lstrip())
        (tmp_path / "spec.yaml").write_text(textwrap.dedent(spec).lstrip())
        return tmp_path / "spec.yaml"

    return write_spec


@pytest.fixture
def build_model(write_spec):
    return lambda spec, **tables: load_model(write_spec(spec, **tables), Overrides())


@pytest.fixture
def pgm(monkeypatch):
    """Return a function that runs a command in-process and asserts that it exits with `status`."""
    monkeypatch.setenv("PGM_TRACEBACK", "1")

    def run_command(*arguments, status=0):
        result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run_command
