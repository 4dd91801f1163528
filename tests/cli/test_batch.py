import gc
import signal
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
    wait_for_blocked_process,
    wait_until,
    write_function_modules,
)

from pgmcli.api.batch.fit import run_task
from pgmcli.api.batch.names import derive_directory_names, derive_fit_names
from pgmcli.api.batch.records import BatchRequest
from pgmcli.api.batch.tasks import RESERVED_FILE_NAMES, BatchTasks
from pgmcli.expr import graph
from pgmcli.native.jit import compile_module
from pgmcli.spec.records import Overrides

BATCH_COMMAND = ("batch", "spec.yaml", "--out", "out", "--no-plots")


def interleave_groups(**tables):
    """Return one CSV with the rows of `tables` interleaved, and the table name in column `g`."""
    lines = [[f"{name},{line}\n" for line in text.splitlines()[1:]] for name, text in tables.items()]
    return "g,x,y\n" + "".join(line for row_group in zip(*lines, strict=True) for line in row_group)


def get_skipped_names(result):
    return [fit_record["name"] for fit_record in result["fits"] if fit_record["skipped"]]


def test_batch_matches_run_for_any_job_count_and_order(pgm, write_spec):
    write_spec(SPEC, a=generate_csv(1), b=generate_csv(2, 30), c=generate_csv(3, 7))
    pgm(*BATCH_COMMAND, "c.csv", "a.csv", "b.csv")
    pgm(*BATCH_COMMAND, "a.csv", "b.csv", "c.csv", "--jobs", 1, "--out", "serial")
    for name in "abc":
        pgm("run", "spec.yaml", "--data", f"points={name}.csv", "--out", name, "--no-plots")
        assert (
            read_result_files(name) == read_result_files(f"out/{name}") == read_result_files(f"serial/{name}")
        )
    batch_rows = read_rows("out/batch.csv")
    assert [row["name"] for row in batch_rows] == ["c", "a", "b"]
    assert list(batch_rows[0])[:5] == ["name", "status", "reason", "level_mean", "level_sd"]
    assert batch_rows[1]["slope_q84"] == next(
        row["q84"] for row in read_rows("a/summary.csv") if row["name"] == "slope"
    )
    assert Path("out/done").exists()


def test_rerun_skips_completed_fits_and_invalidates_failed_fits(pgm, write_spec):
    write_spec(SPEC, a=generate_csv(1), b=generate_csv(2), c=generate_csv(3))
    pgm(*BATCH_COMMAND, "a.csv", "b.csv", "c.csv")
    original_rows = read_rows("out/batch.csv")
    write_spec(SPEC, b=generate_csv(4), c="x,y\n1,2\n2,oops\n")
    assert get_skipped_names(
        pgm(*BATCH_COMMAND, "a.csv", "b.csv", "c.csv", "gone.csv", "--json", status=2)
    ) == ["a"]
    row_a, row_b, row_c, missing_row = read_rows("out/batch.csv")
    assert row_a == original_rows[0] and row_b["level_mean"] != original_rows[1]["level_mean"]
    assert (row_c["status"], row_c["level_mean"]) == ("failed", "") and "c.csv:3" in row_c["reason"]
    assert "`gone.csv` does not exist" in missing_row["reason"]
    assert Path("out/c/chains.csv").exists() and not Path("out/c/done").exists()
    assert not Path("out/done").exists()


def test_batch_resume_matches_run_resume(pgm, write_spec):
    write_spec(SPEC, a=generate_csv(1), b=generate_csv(2))
    for extra_options in ([], ["--resume", "--ess", 6000]):
        pgm(*BATCH_COMMAND, "a.csv", "b.csv", *extra_options)
        pgm("run", "spec.yaml", "--data", "points=b.csv", "--out", "b", "--no-plots", *extra_options)
    assert read_result_files("out/b") == read_result_files("b")
    assert min(float(row["ess_bulk"]) for row in read_rows("out/a/summary.csv")) >= 6000


def test_rerun_renders_missing_figures(pgm, write_spec):
    write_spec(SPEC, **{"$x": generate_csv(1)})
    pgm(*BATCH_COMMAND, "$x.csv")
    pgm(*BATCH_COMMAND[:-1], "$x.csv")
    assert Path("out/estimates.png").exists() and Path("out/$x/corner.png").exists()


def test_failed_expectation_marks_fit_failed(pgm, write_spec):
    write_spec(SPEC + "expect: [{that: level < 5, probability: 0.9}]\n", a=generate_csv(0), b=generate_csv(9))
    pgm(*BATCH_COMMAND, "a.csv", "b.csv", status=4)
    assert read_statuses("out") == {"a": "converged", "b": "failed"}


@pytest.mark.parametrize(
    ("spec", "arguments", "message"),
    [
        (SPEC.replace("+ slope", "+ slpoe"), ["gone.csv", "a.csv", "b.csv"], "`slpoe` is not"),
        (SPEC, ["a.csv", "b.csv", "--ess", "many"], "error"),
        (SPEC, ["a.csv", "a.csv"], "given 2 times"),
        (SPEC, ["a.csv", "--by", "g"], "either"),
        (SPEC, ["--by", "h"], "no column `h`"),
        (SPEC, ["--by", "g"], "points.csv:3"),
        (SPEC, ["a.csv", "--with", "own.csv"], "`slope` names no fixed node"),
    ],
)
def test_batch_level_error_is_reported_once(pgm, write_spec, spec, arguments, message):
    write_spec(
        spec,
        a=generate_csv(1),
        b=generate_csv(2),
        points="g,x,y\na,1,2\n,2,3\na,3,4\n",
        own="name,slope\na,1\n",
    )
    assert pgm(*BATCH_COMMAND, *arguments, status=2).count(message) == 1
    assert not Path("out").exists()


def test_missing_column_fails_only_affected_fit(pgm, write_spec):
    write_spec(SPEC, a=generate_csv(1).replace("x,", "z,"), b=generate_csv(2))
    pgm(*BATCH_COMMAND, "a.csv", "b.csv", status=2)
    assert read_statuses("out") == {"a": "failed", "b": "converged"}


def test_groups_are_fitted_as_separate_tables(pgm, write_spec):
    spec = SPEC.replace("points.csv", "{file: points.csv, where: g != 'c' and x < 100}")
    spec += "report: {outliers: abs(y - level) > 9}\n"
    points = (
        interleave_groups(b=generate_csv(2), a=generate_csv(1), c=generate_csv(3), d=generate_csv(4))
        + "a,500,1\n,500,1\nd,1,oops\n"
    )
    write_spec(spec, points=points, a=interleave_groups(a=generate_csv(1)), own="g,zero\na,1.5\nb,0\nd,0\n")
    command = (*BATCH_COMMAND, "--by", "g", "--with", "own.csv", "--json")
    result = pgm(*command, status=2)
    assert read_statuses("out") == {"b": "converged", "a": "converged", "d": "failed"}
    assert "points.csv:52" in result["fits"][2]["reasons"][0]
    assert [row["label"] for row in read_rows("out/a/outliers.csv")][:3] == ["2", "6", "10"]
    pgm("run", "spec.yaml", "--data", "points=a.csv", "--set", "zero=1.5", "--out", "a", "--no-plots")
    assert read_result_files("a")["chains.csv"] == read_result_files("out/a")["chains.csv"]
    pgm("predict", "out/a", "--data", "points=a.csv", "--out", "predicted")
    pgm("compare", "out/a")

    write_spec(spec, points=points.replace("b,0.00,", "b,0.10,"), own="g,zero\na,1.5\nb,0\n")
    result = pgm(*command, status=2)
    assert get_skipped_names(result) == ["a"]
    assert "no row for `d`" in result["fits"][2]["reasons"][0]


def test_directory_names_are_unique_and_prevent_path_traversal():
    safe_names = ["ngc 300", "Tromsø", "=1+1", "$x"]
    unsafe_names = [
        "../a",
        "a/b",
        "a%2Fb",
        ".",
        "..",
        "<b>",
        "M31",
        "m31",
        "é",
        "e\u0301",
        "Done",
        *RESERVED_FILE_NAMES,
    ]
    names = [*safe_names, *unsafe_names, "é" * 300, "é" * 301, ".pgm-ready", "a\0", "\udcff"]
    directories = derive_directory_names(names, RESERVED_FILE_NAMES)
    assert directories[: len(safe_names)] == safe_names
    assert len({name.casefold() for name in (*directories, *RESERVED_FILE_NAMES)}) == len(names) + len(
        RESERVED_FILE_NAMES
    )
    assert not [name for name in directories if "/" in name or name[0] == "." or len(name.encode()) > 200]
    assert derive_directory_names(names[::-1], RESERVED_FILE_NAMES) == directories[::-1]
    assert derive_fit_names([Path("a/m.csv"), Path("b/m.csv"), Path("n.csv.gz")]) == [
        "a/m.csv",
        "b/m.csv",
        "n",
    ]


def test_batch_csv_lists_unescaped_names(pgm, write_spec):
    write_spec(SPEC, points=interleave_groups(**{"../a": generate_csv(1), "done": generate_csv(2)}))
    pgm(*BATCH_COMMAND, "--by", "g")
    assert read_statuses("out") == {"../a": "converged", "done": "converged"}
    assert Path("out/done").is_file() and not Path("a").exists()


def test_subsequent_fits_neither_recompile_nor_leak_nodes(write_spec):
    row_counts = {"a": 20, "b": 33, "c": 90, "d": 150}
    spec = write_spec(SPEC, **{name: generate_csv(1, row_count) for name, row_count in row_counts.items()})
    files = [Path(f"{name}.csv") for name in row_counts]
    cache_counts = []
    for task in BatchTasks(BatchRequest(spec, Overrides(), files, None, None, Path("out"), None, 1)):
        assert run_task(task).status == "converged"
        graph._make_size_data.cache_clear()  # this cache is bounded, so it is not a leak
        gc.collect()
        cache_counts.append((compile_module.cache_info().misses, len(graph._interned_nodes)))
    assert cache_counts[1:] == cache_counts[:1] * 3


def test_worker_crash_fails_only_affected_fit(pgm, write_spec):
    write_spec(FUNCTION_SPEC, a=generate_csv(1), b=generate_csv(2, first_x=666), c=generate_csv(3))
    write_function_modules()
    output = pgm(*BATCH_COMMAND, "a.csv", "b.csv", "c.csv", "--allow-python", "--jobs", 1, status=1)
    assert read_statuses("out") == {"a": "converged", "b": "failed", "c": "converged"}
    assert "exited twice" in output


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signal_terminates_workers_and_rerun_resumes(pgm, write_spec, signal_number):
    write_spec(FUNCTION_SPEC, a=generate_csv(1), b=generate_csv(2, first_x=777))
    write_function_modules()
    command = (*BATCH_COMMAND, "a.csv", "b.csv", "--allow-python", "--jobs", 1)
    with start_pgm(*command) as process:
        try:
            worker_pid, _ = wait_for_blocked_process()
            assert "another run" in pgm(*command, status=2)
            process.send_signal(signal_number)
            assert "Traceback" not in process.communicate()[1]
            wait_until(lambda: has_exited(worker_pid))
        finally:
            process.kill()
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    assert not Path("out/done").exists()
    Path("gate").unlink()
    assert get_skipped_names(pgm(*command, "--json")) == ["a"]
