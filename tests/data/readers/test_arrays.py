import hashlib
import json
import random
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from pgmcli import limits
from pgmcli.data import read_array
from pgmcli.errors import InputError
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.model.plates import get_plate_axes
from pgmcli.spec.records import InMemoryData

PIXELS = np.array([[0, 51, 102], [153, 204, 255]], dtype=np.uint8)
OBSERVED_NODES = "{mu: 'normal(0, 1)', y: {dist: 'normal(mu, 1)', observed: a}}"


@pytest.fixture
def load_model(build_model):
    def load_model(file, extra_keys="", nodes=OBSERVED_NODES, plates="{}"):
        data = f"{{a: {{file: {file}, plate: [row, col], {extra_keys}}}}}"
        return build_model(f"data: {data}\nplates: {plates}\nnodes: {nodes}")

    return load_model


def evaluate_observation(model, attribute="values"):
    node = model.nodes["y"]
    return evaluate_fixed(getattr(node.observation, attribute), get_plate_axes(node.plates))


def test_array_formats_load_identical_values(load_model):
    np.save("a.npy", np.asfortranarray(PIXELS / 255))
    Image.fromarray(PIXELS).save("grey.png")
    Image.fromarray(PIXELS).convert("RGBA").save("colour.png")
    Image.fromarray(PIXELS.astype(np.uint16) * 257).save("deep.png")
    np.savetxt("a.txt", PIXELS / 255, header="a comment")
    np.savetxt("a.csv.gz", PIXELS / 255, delimiter=",")
    for file in ("a.npy", "grey.png", "colour.png", "deep.png", "a.txt", "a.csv.gz"):
        model = load_model(file)
        np.testing.assert_allclose(evaluate_observation(model), PIXELS / 255)
        assert list(model.scope.plates["col"].labels) == ["1", "2", "3"]


def test_masked_and_sentinel_elements_are_missing_states(load_model):
    Path("a.txt").write_text("1 -1 NA\n-1 7 -99\n")
    Path("seen.txt").write_text("1 1 1\n1 0 1\n")
    nodes = "{y: {states: [-1, 1], table: [0.5, 0.5], observed: a}}"
    model = load_model("a.txt", "mask: seen.txt, missing: [-99]", nodes, "{col: [x, y, z]}")
    np.testing.assert_array_equal(evaluate_observation(model), [[1, 0, np.nan], [0, np.nan, np.nan]])
    np.testing.assert_array_equal(evaluate_observation(model, "missing_mask"), [[0, 0, 1], [0, 1, 1]])
    with pytest.raises(InputError, match=r"a\.txt:2: error: `a` has 7: the states of `y` are `-1`, `1`"):
        load_model("a.txt", "missing: [-99]", nodes)


@pytest.mark.parametrize(
    "nodes",
    [
        "{y: {plate: [row, col], dist: 'normal(a, 1)'}}",
        "{y: {dist: 'normal(0, 1)', observed: 'a - mean(a, row, col)'}}",
        "{y: {dist: 'normal(0, 1)', observed: 'a[2, 1]'}}",
    ],
)
def test_required_missing_element_is_reported_with_index(load_model, nodes):
    Path("a.txt").write_text("1 2 3\nnan 5 6\n")
    with pytest.raises(InputError, match=r"a\.txt:2: error: `a\[2,1\]` is missing"):
        load_model("a.txt", nodes=nodes, plates="{col: 3}")


@pytest.mark.parametrize(
    ("text", "plates", "message"),
    [
        ("1 2\n3\n", "{}", "a.txt:2: error: the row has 1 cells"),
        ("x y\n1 2\n", "{}", "a.txt:1: error: cell 1 of the row is `x`"),
        ("1 2\n3 inf\n", "{}", "a.txt:2: error: `a` has inf"),
        ("", "{}", "no elements"),
        ("1 2\n", "{col: 3}", "2 elements along `col`, but the plate has 3"),
    ],
)
def test_invalid_text_array_is_rejected(load_model, text, plates, message):
    Path("a.txt").write_text(text)
    with pytest.raises(InputError) as exc_info:
        load_model("a.txt", plates=plates)
    assert message in str(exc_info.value)


def test_unsupported_or_oversized_array_is_rejected(load_model, monkeypatch):
    np.save("objects.npy", np.array([[{}]]), allow_pickle=True)
    np.save("cube.npy", np.zeros((1, 2, 2)))
    Image.new("LA", (2, 2)).save("clear.png")
    Image.new("L", (3, 2)).save("big.png")
    monkeypatch.setattr(limits, "MAX_ELEMENTS", 5)
    expected_errors = {
        "objects.npy": "pickled",
        "cube.npy": "2 plates",
        "clear.png": "transparent",
        "big.png": "the limit",
    }
    for file, message in expected_errors.items():
        with pytest.raises(InputError, match=message):
            load_model(file)


@pytest.mark.filterwarnings("ignore")
def test_corrupt_file_error_includes_file_name(load_model):
    np.save("a.npy", PIXELS)
    Image.fromarray(PIXELS).save("a.png")
    rng = random.Random(0)
    for path in (Path("a.npy"), Path("a.png")):
        original_bytes = path.read_bytes()
        for _ in range(150):
            offset = rng.randrange(len(original_bytes))
            path.write_bytes(
                original_bytes[:offset] + rng.choice([b"", rng.randbytes(1) + original_bytes[offset + 1 :]])
            )
            try:
                load_model(path)
            except InputError as error:
                assert path.name in str(error)


def test_run_saves_array_and_hashes(load_model, pgm):
    np.save("a.npy", PIXELS / 255)
    np.save("seen.npy", PIXELS > 0)
    load_model("a.npy", "mask: seen.npy")
    pgm("run", "spec.yaml", "--out", "out", "--no-plots")
    assert json.loads(Path("out/run.json").read_text())["hashes"]["data"] == {
        name: hashlib.sha256(Path(file).read_bytes()).hexdigest()
        for name, file in (("a", "a.npy"), ("a.mask", "seen.npy"))
    }
    assert '"y[1,1]"' in Path("out/summary.csv").read_text()
    with h5py.File("out/posterior.nc") as file:
        np.testing.assert_array_equal(file["constant_data/a"], np.where(PIXELS, PIXELS / 255, np.nan))


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_missing_sentinel_matches_float32_by_repr(load_model, is_in_memory):
    array = np.array([[1, -99.9, 0], [np.finfo("f4").min, 2, -99.89]], dtype="f4")
    np.save("a.npy", array)
    source = load_model("a.npy", "missing: [-99.9, -3.4028234663852886e38, 1e-300, 1e300]").spec.data["a"]
    values = read_array(InMemoryData(**vars(source), content=array) if is_in_memory else source).values
    assert values.dtype == np.float64
    np.testing.assert_array_equal(values, np.where([[0, 1, 0], [1, 0, 0]], np.nan, array))
