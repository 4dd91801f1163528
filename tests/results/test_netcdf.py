import json
import resource
from dataclasses import replace

import arviz as az
import numpy as np
import pytest

from pgmcli.infer.posterior import Posterior
from pgmcli.labels import IntegerLabels
from pgmcli.results.identity import RunIdentity
from pgmcli.results.netcdf import write_netcdf
from pgmcli.results.record import ObservationRecord, RunRecord, TableRecord
from pgmcli.target.draws import NodeDraws

BANDS = ["g", "r/i", "Tromsø"]
ROW_LABELS = IntegerLabels(range(1, 7))


def make_variable(name, plates=(), labels=(), draw_count=100, **fields):
    flat_indices = fields.get("flat_indices")
    element_count = (
        int(np.prod([len(plate) for plate in labels])) if flat_indices is None else len(flat_indices)
    )
    return NodeDraws(
        name, plates, labels, np.random.default_rng(0).normal(size=(4, draw_count, element_count)), **fields
    )


def make_run(primary_variables, other_variables=(), log_likelihood=(), tables=(), observations=()):
    posterior = Posterior(
        "converged", (), (), "emcee", (), 1, primary_variables, other_variables, log_likelihood=log_likelihood
    )
    return RunRecord("σ", RunIdentity("nodes: {}\n", {}, {}, (1000,)), 0, posterior, tables, observations, {})


@pytest.fixture
def round_trip(tmp_path):
    def write_and_open(*arguments, **fields):
        write_netcdf(make_run(*arguments, **fields), tmp_path / "posterior.nc")
        return az.from_netcdf(tmp_path / "posterior.nc")

    return write_and_open


def test_plates_are_stored_as_labelled_dimensions(round_trip):
    w = make_variable("w", ("points", "band"), (ROW_LABELS, BANDS), label=r"$w$", unit="days since 2000")
    inference_data = round_trip([w, make_variable("σ")])
    assert inference_data.posterior.w.dims == ("chain", "draw", "points", "band")
    np.testing.assert_array_equal(inference_data.posterior.w.sel(points=2, band="Tromsø"), w.draws[..., 5])
    assert inference_data.posterior["σ"].dims == ("chain", "draw")
    assert (inference_data.posterior.w.label, inference_data.posterior.w.unit) == (w.label, w.unit)
    assert (inference_data.attrs["pgm_format"], inference_data.attrs["spec"]) == (1, "nodes: {}\n")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["10", "-2"], [10, -2]),
        (["007", "7"], ["007", "7"]),
        (["NA", ""], ["NA", ""]),
        (["a\0"], ["a\ufffd"]),
    ],
)
def test_labels_convert_to_integers_only_if_lossless(round_trip, labels, expected):
    assert round_trip([make_variable("a", ("p",), (labels,))]).posterior.p.values.tolist() == expected


def test_name_collisions_are_disambiguated(round_trip):
    posterior = round_trip(
        [
            make_variable("band", ("band",), (BANDS,)),
            make_variable("cov", ("band", "band"), (BANDS, BANDS)),
            make_variable("chain", ("draw",), (ROW_LABELS,)),
            make_variable("chain_2"),
            make_variable("a/b", ("c/d",), (ROW_LABELS,)),
        ]
    ).posterior
    assert {name: (posterior[name].node, *posterior[name].dims[2:]) for name in posterior.data_vars} == {
        "band": ("band", "band_2"),
        "cov": ("cov", "band_2", "band_3"),
        "chain_3": ("chain", "draw_2"),
        "chain_2": ("chain_2",),
        "a_b": ("a/b", "c_d"),
    }
    assert (posterior.band_3.plate, posterior.c_d.plate) == ("band", "c/d")


@pytest.mark.parametrize("name", ["sample", "chain", "draw", "summary", "ci_bound", "label"])
@pytest.mark.parametrize("is_plate", [True, False])
def test_reserved_arviz_names_support_extract_and_summary(round_trip, name, is_plate):
    node = make_variable("a", (name,), (ROW_LABELS,)) if is_plate else make_variable(name)
    inference_data = round_trip([node, make_variable("b")])
    arrays_by_node = {array.node: array for array in az.extract(inference_data).data_vars.values()}
    np.testing.assert_array_equal(arrays_by_node[node.name].values.T.ravel(), node.draws.ravel())
    assert len(az.summary(inference_data)) == node.size + 1


def test_all_groups_use_same_draw_indices(round_trip):
    slope = make_variable("slope", draw_count=1003)
    latent = make_variable("x", ("points",), (ROW_LABELS,))
    inference_data = round_trip([slope], [latent], [replace(latent, name="y", draws=-1 + latent.draws / 10)])
    draw_indices = np.arange(100) * 1003 // 100
    np.testing.assert_array_equal(inference_data.posterior.draw, draw_indices)
    np.testing.assert_array_equal(inference_data.log_likelihood.draw, draw_indices)
    np.testing.assert_array_equal(inference_data.posterior.slope, slope.draws[:, draw_indices, 0])
    np.testing.assert_array_equal(inference_data.posterior.x, latent.draws)
    assert az.loo(inference_data).elpd == pytest.approx(-6, abs=0.1)


def test_moments_only_nodes_are_stored_in_separate_group(round_trip):
    large_variables = [
        make_variable(name, ("points",), (ROW_LABELS,), n, moments_only=True)
        for name, n in [("a", 5), ("b", 7)]
    ]
    inference_data = round_trip([make_variable("slope")], large_variables)
    assert (list(inference_data.posterior.data_vars), inference_data.posterior.sizes["draw"]) == (
        ["slope"],
        100,
    )
    assert inference_data.posterior_large.a.draw.values.tolist() == [0, 20, 40, 60, 80]
    np.testing.assert_array_equal(inference_data.posterior_large.b, large_variables[1].draws)


def test_element_subset_has_separate_dimension(round_trip):
    y = make_variable("y", ("points", "band"), (ROW_LABELS, BANDS), flat_indices=np.array([0, 5]))
    posterior = round_trip([make_variable("t", flat_indices=np.array([0]))], [y]).posterior
    assert list(posterior.data_vars) == ["t", "y"]
    assert posterior.y.y_cell.values.tolist() == ["1,g", "2,Tromsø"]
    assert posterior.y.y_position.values.tolist() == [0, 5]


@pytest.mark.parametrize("other_indices", [None, np.array([0, 2, 3, 5])])
def test_node_with_primary_element_subset_is_stored_in_full(round_trip, other_indices):
    full_variable = make_variable("x", ("points",), (ROW_LABELS,))
    primary_subset = replace(
        full_variable, flat_indices=np.array([1, 4]), draws=full_variable.draws[..., [1, 4]]
    )
    other_subset = (
        full_variable
        if other_indices is None
        else replace(full_variable, flat_indices=other_indices, draws=full_variable.draws[..., other_indices])
    )
    actual = round_trip([primary_subset], [other_subset]).posterior.x
    assert actual.dims[2] == "points"
    np.testing.assert_array_equal(actual, full_variable.draws)


def test_discrete_draws_record_state_coding(round_trip):
    state_indices = np.tile([0.0, 1.0], (4, 3))[..., None]
    spin = NodeDraws("spin", (), (), state_indices, is_discrete=True, states=["1", "-1"])
    posterior = round_trip([spin, replace(spin, name="grade", states=["A", "B"])]).posterior
    assert (posterior.spin.coding, posterior.spin.values[0, :2].tolist()) == ("labels", [1, -1])
    assert (posterior.grade.coding, posterior.grade.dtype) == ("positions", np.int64)
    assert json.loads(posterior.grade.states) == ["A", "B"]


def test_constant_and_observed_data_round_trip(round_trip):
    flux = np.array([1.5, np.nan, 1 / 3])
    columns = {"z": flux, "log U/ppm": flux * 2, "log U ppm": ["007", "NA", "é"]}
    tables = (TableRecord("stars", BANDS, columns, "abc"), TableRecord("bare", ROW_LABELS, {}, "def"))
    observations = (
        ObservationRecord("y", ("stars",), (BANDS,), flux),
        ObservationRecord("n", (), (), np.array(3.0)),
    )
    inference_data = round_trip([make_variable("a")], tables=tables, observations=observations)
    constant_data = inference_data.constant_data
    assert [constant_data[name].column for name in constant_data.data_vars] == list(columns)
    for name in constant_data.data_vars:
        np.testing.assert_array_equal(constant_data[name], columns[constant_data[name].column])
    assert (constant_data.stars.values.tolist(), constant_data.bare.size, constant_data.bare.sha256) == (
        BANDS,
        6,
        "def",
    )
    np.testing.assert_array_equal(inference_data.observed_data.y, flux)
    assert inference_data.observed_data.n.item() == 3


@pytest.mark.parametrize("max_bytes", [0, 100, 5000, 30_000, 150_000, 800_000])
@pytest.mark.parametrize("label_count", [3, 200_000])  # with many labels, HDF5 rereads the failed write
def test_exceeding_file_size_limit_raises_os_error(tmp_path, max_bytes, label_count):
    table = TableRecord("stars", [f"label-number-{index}" for index in range(label_count)], {}, "abc")
    variables = [
        make_variable("a", ("points",), (ROW_LABELS,), 3000),
        make_variable("b", ("band",), (BANDS,), 3000),
    ]
    run = make_run(variables, tables=(table,))
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
        try:
            write_netcdf(run, tmp_path / "posterior.nc")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
