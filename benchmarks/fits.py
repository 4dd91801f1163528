"""Compare the process time of `pgm fit` with that of specialised solvers that reach the same optimum.

Usage: python benchmarks/fits.py [curve|ridge|lasso|image]...

Requires the `benchmark` extra. Each baseline script prints its final log density, and the table shows the
relative difference from that of `pgm fit`.
"""

import compileall
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pgmcli

PGM = Path(sys.executable).with_name("pgm")
MAX_REPEATS, TIME_BUDGET = 3, 10  # repetition stops after `TIME_BUDGET` seconds in total
RELATIVE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class FitCase:
    baseline_name: str
    target_ratio: float  # the time of pgm divided by that of the baseline
    data_script: str  # runs in a subprocess, since a child process inherits its parent's peak memory
    spec: str
    baseline_script: str  # receives the log density of `pgm fit` as its argument


def make_curve_case() -> FitCase:
    data_script = """
        x = rng.uniform(0, 10, 1_000_000)
        np.save("x.npy", x)
        np.save("y.npy", 3 * np.exp(-0.7 * x) + 1 + 0.1 * rng.standard_t(2, len(x)))
    """
    spec = """
        data:
          x: {file: x.npy, plate: [row]}
          seen: {file: y.npy, plate: [row]}
        nodes:
          height: flat()
          rate: flat()
          base: flat()
          y: {dist: "cauchy(height * exp(-rate * x) + base, 0.1)", observed: seen}
    """
    baseline_script = """
        from scipy.optimize import least_squares
        x, y = np.load("x.npy"), np.load("y.npy")

        def compute_residuals(p):
            return p[0] * np.exp(-p[1] * x) + p[2] - y

        def compute_jacobian(p):
            decay = np.exp(-p[1] * x)
            return np.column_stack([decay, -p[0] * x * decay, np.ones(len(x))])

        result = least_squares(compute_residuals, [1, 1, 0], compute_jacobian, loss="cauchy", f_scale=0.1)
        print(-2 * result.cost / 0.1**2 - len(x) * np.log(np.pi * 0.1))
    """
    return FitCase("SciPy least_squares", 0.5, data_script, spec, baseline_script)


def make_regression_case(prior: str, estimator: str, log_prior: str) -> FitCase:
    data_script = """
        x = rng.standard_normal((20_000, 1_000))
        w = rng.standard_normal(1_000) * (rng.random(1_000) < 0.1)
        np.save("x.npy", x)
        np.save("y.npy", x @ w + rng.standard_normal(len(x)))
    """
    spec = f"""
        data:
          x: {{file: x.npy, plate: [row, coef]}}
          seen: {{file: y.npy, plate: [row]}}
        nodes:
          w: {{plate: coef, dist: "{prior}"}}
          y: {{dist: "normal(sum(x * w, coef), 1)", observed: seen}}
    """
    baseline_script = f"""
        from sklearn.linear_model import Lasso, Ridge
        x, y = np.load("x.npy"), np.load("y.npy")
        w = {estimator}.fit(x, y).coef_
        print(np.sum(-0.5 * (x @ w - y) ** 2 - 0.5 * np.log(2 * np.pi)) + np.sum({log_prior}))
    """
    return FitCase("scikit-learn", 1, data_script, spec, baseline_script)


def make_ridge_case() -> FitCase:
    log_prior = "-50 * w**2 - 0.5 * np.log(2 * np.pi / 100)"
    return make_regression_case("normal(0, 0.1)", "Ridge(100, fit_intercept=False)", log_prior)


def make_lasso_case() -> FitCase:
    log_prior = "np.log(100) - 200 * abs(w)"
    return make_regression_case("laplace(0, 1 / 200)", "Lasso(200 / len(y), fit_intercept=False)", log_prior)


def make_image_case() -> FitCase:
    data_script = """
        from scipy.fft import idctn
        frequency = np.hypot(*np.indices((512, 512)))
        weights = 30 * rng.standard_normal((512, 512)) / (1 + frequency) ** 1.3
        pixels = idctn(weights, norm="ortho") + 0.02 * rng.standard_normal((512, 512))
        np.save("pixels.npy", np.where(rng.random((512, 512)) < 0.2, pixels, np.nan))
    """
    spec = """
        data:
          pixels: {file: pixels.npy, plate: [row, col]}
        nodes:
          weight: {plate: [row, col], dist: "laplace(0, 0.02)"}
          seen: {dist: "normal(idct(weight, row, col), 0.02)", observed: pixels}
    """
    # The baseline needs no convergence test: it stops within tolerance of the log density of `pgm fit`.
    baseline_script = f"""
        from scipy.fft import dctn, idctn
        pixels, target = np.load("pixels.npy"), float(sys.argv[1])
        mask, y = ~np.isnan(pixels), np.nan_to_num(pixels)
        constant = -mask.sum() * np.log(0.02 * np.sqrt(2 * np.pi)) - y.size * np.log(0.04)
        w, extrapolated, t = np.zeros_like(y), np.zeros_like(y), 1
        for step in range(1, 20_000):
            gradient_step = extrapolated - dctn(mask * idctn(extrapolated, norm="ortho") - y, norm="ortho")
            w_next = np.sign(gradient_step) * np.maximum(abs(gradient_step) - 0.02, 0)
            t_next = (1 + np.sqrt(1 + 4 * t * t)) / 2
            w, extrapolated, t = w_next, w_next + (t - 1) / t_next * (w_next - w), t_next
            if step % 20 == 0:
                residuals = (mask * idctn(w, norm="ortho") - y) / 0.02
                logp = constant - 0.5 * np.sum(residuals**2) - np.sum(abs(w)) / 0.02
                if logp > target - {RELATIVE_TOLERANCE} * abs(target):
                    break
        print(logp)
    """
    return FitCase("NumPy FISTA", 0.5, data_script, spec, baseline_script)


CASES: dict[str, Callable[[], FitCase]] = {
    "curve": make_curve_case,
    "ridge": make_ridge_case,
    "lasso": make_lasso_case,
    "image": make_image_case,
}


def build_python_command(script: str, *arguments: str) -> list[str]:
    preamble = "import sys\nimport numpy as np\n"
    return [sys.executable, "-c", preamble + textwrap.dedent(script), *arguments]


def measure_command(command: list[str], directory: Path) -> tuple[float, float, str]:
    """Run `command` repeatedly, and return its minimum seconds, peak megabytes and standard output."""
    durations: list[float] = []
    while len(durations) < MAX_REPEATS and sum(durations) < TIME_BUDGET:
        with (directory / "output").open("w") as output_file:
            start_time = time.perf_counter()
            _, wait_status, usage = os.wait4(
                subprocess.Popen(command, cwd=directory, stdout=output_file).pid, 0
            )
        durations.append(time.perf_counter() - start_time)
        if wait_status:
            raise SystemExit(f"{command[0]} exited with status {os.waitstatus_to_exitcode(wait_status)}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return min(durations), megabytes, (directory / "output").read_text()


def benchmark_case(name: str, directory: Path) -> None:
    case = CASES[name]()
    subprocess.check_call(
        build_python_command("rng = np.random.default_rng(0)" + textwrap.dedent(case.data_script)),
        cwd=directory,
    )
    (directory / "spec.yaml").write_text(textwrap.dedent(case.spec))
    pgm_seconds, megabytes, output = measure_command([str(PGM), "fit", "spec.yaml", "--json"], directory)
    logp = json.loads(output)["logp"]
    baseline_seconds, _, output = measure_command(
        build_python_command(case.baseline_script, repr(logp)), directory
    )
    relative_difference = (logp - float(output)) / abs(logp)
    if abs(relative_difference) > RELATIVE_TOLERANCE:
        raise SystemExit(f"{name}: the optimal log densities differ: pgm {logp}, baseline {output}")
    cells = (
        name,
        f"{pgm_seconds:.2f}",
        f"{megabytes:.0f}",
        case.baseline_name,
        f"{baseline_seconds:.2f}",
        f"{pgm_seconds / baseline_seconds:.2f}",
    )
    print("|", " | ".join(cells), f"| {case.target_ratio} | {relative_difference:.0e} |", flush=True)


if __name__ == "__main__":
    compileall.compile_dir(Path(pgmcli.__file__).parent, quiet=1)  # pip precompiles the baselines too
    print("| fit | pgm, s | MB | peer | peer, s | ratio | goal | gap |\n" + "|---" * 8 + "|")
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as directory:
            benchmark_case(name, Path(directory))
