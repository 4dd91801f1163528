"""A small batch spec, and helpers that run batches in subprocesses."""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
SPEC = """
data:
  points: points.csv
nodes:
  level: normal(0, 10)
  slope: normal(0, 5)
  zero: 0
  y:
    dist: student_t(4, zero + level + slope * (x - mean(x)), 0.5)
    observed: y
sampler: {ess: 400}
"""
# `centred` kills its process if `x[0]` is 666, raises if 555, and blocks on the `gate` file if 777.
FUNCTION_SPEC = SPEC.replace("(x - mean(x))", "centred(x)") + "functions: {centred: centring.py:centred}\n"
FUNCTION_SOURCE = """
import os, pathlib, signal, time
from helper import middle

def centred(x):
    if x[0] == 666:
        os.kill(os.getpid(), signal.SIGKILL)
    if x[0] == 555:
        raise ValueError("no")
    gate = pathlib.Path(GATE)
    while x[0] == 777 and gate.exists():
        gate.with_name("held.part").write_text(f"{os.getpid()} {os.getppid()}")
        gate.with_name("held.part").replace(gate.with_name("held"))
        time.sleep(0.05)
    return x - middle(x)
"""


def write_function_modules():
    Path("gate").touch()
    Path("centring.py").write_text(FUNCTION_SOURCE.replace("GATE", repr(str(Path("gate").absolute()))))
    Path("helper.py").write_text("def middle(x):\n    return 5\n")


def generate_csv(seed, row_count=12, first_x=0):
    rng = np.random.default_rng(seed)
    x_values = [first_x, *first_x + rng.uniform(0, 10, row_count - 1)]
    return "x,y\n" + "".join(
        f"{x:.2f},{seed + 0.5 * (x - first_x) + rng.normal(0, 0.5):.2f}\n" for x in x_values
    )


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_statuses(output_directory):
    return {row["name"]: row["status"] for row in read_rows(Path(output_directory, "batch.csv"))}


def read_result_files(output_directory):
    return {
        path.name: path.read_bytes()
        for path in (*Path(output_directory).glob("*.csv"), Path(output_directory, "spec.yaml"))
    }


def start_python(python_arguments, *arguments, python_path=(), **popen_options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*python_path, ROOT]))}
    return subprocess.Popen(
        [sys.executable, *python_arguments, *map(str, arguments)], env=environment, **popen_options
    )


def start_pgm(*arguments):
    python_arguments = ["-P", "-c", "from pgmcli.cli import main; main()"]
    return start_python(
        python_arguments, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError("`condition` was still false after the 60 s timeout")


def wait_for_blocked_process():
    """Wait until a process blocks on the `gate` file, and return its PID and its parent's PID."""
    wait_until(Path("held").exists)
    return tuple(map(int, Path("held").read_text().split()))


def has_exited(pid):
    process_state = subprocess.run(
        ["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True
    ).stdout
    return process_state.strip()[:1] in ("", "Z")
