"""Test covariance files that are flattened, or filtered by their table's `where` condition."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from pgmcli.errors import InputError

COVARIANCE = np.array([[4, 1, 0.5, 0.25], [1, 3, 0.75, 0.1], [0.5, 0.75, 2, 0.2], [0.25, 0.1, 0.2, 1]])
Y = np.array([0.5, -1, 2, 0.25])
TABLE = "name,z,y\nd,1,0.5\nc,0,-1\nb,2,2\na,3,0.25\n"
SELECTED_ROWS = [0, 2, 3]
NODES = "nodes: {m: 'normal(0, 1)', y: {dist: 'mvnormal(m, C, over=t)', observed: y}}"
FILTERED_SPEC = "data: {t: {file: t.csv, where: z > 0}, C: {file: c.txt, plate: [t, t]}}\n" + NODES


def write_flattened_array(values_per_line=1, separator=" ", size_header="4\n"):
    elements = list(map(str, COVARIANCE.ravel()))
    line_offsets = range(0, len(elements), values_per_line)
    Path("c.txt").write_text(
        size_header + "".join(separator.join(elements[i : i + values_per_line]) + "\n" for i in line_offsets)
    )


@pytest.fixture
def load_array(build_model):
    def load_array(plates="[p, p]"):
        spec = f"data: {{C: {{file: c.txt, plate: {plates}}}}}\nnodes: {{m: 'normal(0, 1)'}}"
        return build_model(spec).scope.arrays["C"].array_file

    return load_array


@pytest.mark.parametrize("plates", ["[p, p]", "[p, q]"])
@pytest.mark.parametrize(
    "layout", [(1,), (4,), (5,), (16,), (3, ","), (16, " ", "4 "), (1, " ", "# N\n4.000e+00\n\n")]
)
def test_size_prefixed_flattened_array_is_read_as_square(load_array, layout, plates):
    write_flattened_array(*layout)
    assert load_array(plates).values.tolist() == COVARIANCE.tolist()


def test_flattened_array_is_row_major_with_element_locations(load_array):
    Path("c.txt").write_text("2\n1\nNA\n\n3\n4\n")
    array = load_array()
    np.testing.assert_equal(array.values, [[1, np.nan], [3, 4]])
    assert array.locate_element((1, 1)).line == 6


@pytest.mark.parametrize(
    ("content", "plates", "shape"),
    [("2\n1\n2\n3\n4\n", "[p]", (5,)), ("2\n1\n2\n3\n4\n", "[p, q]", (5, 1)), ("2\n", "[p, p]", (1, 1))],
)
def test_column_with_leading_integer_is_not_reshaped(load_array, content, plates, shape):
    Path("c.txt").write_text(content)
    assert load_array(plates).values.shape == shape


@pytest.mark.parametrize(
    ("content", "message"),
    [("2\n1\n2\n3\n", "c.txt:1: .*2 x 2 array of 4 values.* 3 values"), ("2\n1 2\n3 x\n", "c.txt:3: .*`x`")],
)
def test_invalid_flattened_array_is_rejected(load_array, content, message):
    Path("c.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        load_array()


@pytest.mark.parametrize("is_prefiltered", [False, True])
def test_where_filters_rows_and_columns(write_spec, pgm, is_prefiltered):
    spec, submatrix = write_spec(FILTERED_SPEC, t=TABLE), COVARIANCE[np.ix_(SELECTED_ROWS, SELECTED_ROWS)]
    np.savetxt("c.txt", submatrix if is_prefiltered else COVARIANCE)
    expected = stats.multivariate_normal(np.full(3, 0.1), submatrix).logpdf(Y[SELECTED_ROWS])
    assert pgm("logp", spec, "m=0.1", "--json")["terms"]["y"] == pytest.approx(expected)


@pytest.mark.parametrize("key", ["", "key: name"])
def test_where_filters_like_plates_and_mask(write_spec, build_model, key):
    np.savetxt("c.txt", COVARIANCE)
    np.savetxt("mask.txt", COVARIANCE != 0.2)
    spec = f"""
        data:
          t: {{file: t.csv, where: z > 0, {key}}}
          C: {{file: c.txt, plate: [t, v], mask: mask.txt}}
        plates: {{u: {{like: t}}, v: {{like: u}}}}
        nodes: {{m: 'normal(0, 1)', y: {{dist: 'normal(m, 1)', observed: C}}}}
    """
    array = build_model(spec, t=TABLE).scope.arrays["C"].array_file
    np.testing.assert_equal(array.values, [[4, 0.5, 0.25], [0.5, 2, np.nan], [0.25, np.nan, 1]])
    assert array.mask.values.tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 1]]
    assert array.locate_element((1, 2)).line == 3


def test_size_mismatch_error_reports_filtered_and_total_rows(write_spec, build_model):
    np.savetxt("c.txt", np.eye(5))
    with pytest.raises(
        InputError, match=r"5 elements along `t`, but the plate has 3 of the 4 rows of t\.csv"
    ):
        build_model(FILTERED_SPEC, t=TABLE)


def test_filtered_array_round_trips_through_predict_and_simulate(write_spec, pgm):
    spec = write_spec(
        """
        data: {t: {file: t.csv, where: z > 0}, C: {file: c.txt, plate: [t, t]}, other: other.csv}
        nodes:
          m: normal(0, 1)
          y: {dist: 'mvnormal(m, C, over=t)', observed: y}
          w: {dist: 'normal(m, 1)', observed: w}
        """,
        t=TABLE,
        other="w\n0.5\n1\n",
    )
    write_flattened_array()
    pgm("run", spec, "--out", "fitted", "--no-plots")
    assert "each of 2 elements" in pgm("predict", "fitted", "--data", "other=other.csv")
    pgm("simulate", spec, "--out", "simulated", "--no-plots")
    assert np.isfinite(pgm("logp", spec, "m=0", "--data-dir", "simulated", "--json")["terms"]["y"])
