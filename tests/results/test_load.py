import json
from pathlib import Path

import numpy as np
import pytest

from pgmcli.errors import InputError
from pgmcli.expr.evaluate import evaluate
from pgmcli.frontend import load_model
from pgmcli.results.load import load_run
from pgmcli.spec.records import Overrides

SPEC = """
    data:
      rows: {file: rows.csv, key: id, columns: {x: Width}, where: keep == 1, missing: [-99]}
      offset: {file: offset.csv, plate: [sides]}
    plates:
      sites: {levels: site}
      sides: [left, right]
      faces: [5, 2]
    nodes:
      face: categorical(stack([0.3, 0.7], faces), over=faces)
      a: {plate: [sides, sites], dist: "normal(offset + face, 1)"}
      y:
        dist: normal(a[side, site] + x + site / 10, 1)
        observed: y
"""
ROWS_CSV = """
    id,Width,site,side,y,keep
    p,0.5,007,left,3.1,1
    q,none,9,left,1,0
    r,1.5,7,right,-99,1
    s,-1,10,right,2.5,1
    t,2,007,left,5.5,1
"""


@pytest.fixture
def completed_run(write_spec, pgm):
    model = load_model(write_spec(SPEC, rows=ROWS_CSV, offset="0\n1\n"), Overrides())
    pgm("run", "spec.yaml", "--out", "out", "--no-plots", "--ess", 100)
    for name in ("rows.csv", "offset.csv", "spec.yaml"):
        Path(name).unlink()
    return model, Path("out")


def test_model_and_draws_reload_without_input_files(completed_run):
    import h5py

    original_model, directory = completed_run
    loaded_run = load_run(directory, allow_python=False)
    for name, plate in original_model.scope.plates.items():
        assert list(loaded_run.model.scope.plates[name].labels) == list(plate.labels)
    assert set(loaded_run.draws) == {node.variable for node in loaded_run.model.latent_nodes}
    values = {variable: draws.reshape(-1, *draws.shape[2:]) for variable, draws in loaded_run.draws.items()}
    (log_likelihood,) = evaluate([loaded_run.model.build_log_term(loaded_run.model.nodes["y"])], values)
    with h5py.File(directory / "posterior.nc") as file:
        np.testing.assert_allclose(log_likelihood, file["log_likelihood/y"][()].reshape(-1, 4), atol=1e-9)


def test_invalid_results_directory_is_rejected_with_cause(completed_run):
    _, directory = completed_run
    metadata = json.loads((directory / "run.json").read_text())
    for overrides, expected_message in (
        ({"format": 2}, "format 2"),
        ({"method": "fit"}, "`pgm fit`"),
        ({"written_by": "other"}, "not a results directory"),
        ({"hashes": {"spec": ""}}, "has changed"),
    ):
        (directory / "run.json").write_text(json.dumps(metadata | overrides))
        with pytest.raises(InputError) as exc_info:
            load_run(directory, allow_python=False)
        assert expected_message in exc_info.value.diagnostics[0].message
