from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from pgmcli.infer.posterior import Posterior
from pgmcli.report.figures.images import ImagePanel, build_image_panels, draw_images
from pgmcli.target.draws import NodeDraws

OBSERVED_IMAGE = np.arange(72.0).reshape(8, 9)


@pytest.fixture
def build_panels(build_model):
    def build_panels(node_spec, draws, modes=None, **fields):
        np.save("a.npy", OBSERVED_IMAGE)
        model = build_model(f"""
        data: {{a: {{file: a.npy, plate: [row, col]}}}}
        nodes:
          x: {{plate: [col, row], {node_spec}}}
          y: {{dist: 'normal(0, 1)', observed: a}}
        """)
        labels = tuple(plate.labels for plate in model.nodes["x"].plates)
        variable = NodeDraws("x", ("col", "row"), labels, np.multiply.outer([draws], np.ones(72)), **fields)
        posterior = Posterior("exact", (), (), "exact", (), 0, (), (variable,))
        return {
            panel.title: panel.values
            for panel in build_image_panels(model, replace(posterior, modes=modes or {}))
        }

    return build_panels


def test_numeric_states_give_moment_panels_and_transposed_observation(build_panels):
    panels = build_panels("states: [-1, 1]", [0, 1, 1, 1], states=["-1", "1"])
    assert list(panels) == ["y, observed", "x, mean", "x, sd"]
    np.testing.assert_array_equal(panels["y, observed"], OBSERVED_IMAGE.T)
    np.testing.assert_allclose(panels["x, mean"], np.full((9, 8), 0.5))
    np.testing.assert_allclose(panels["x, sd"], 0.75**0.5)


def test_labelled_states_give_modal_state_and_probability_panels(build_panels):
    panels = build_panels("states: [sea, land]", [0, 1, 1, 1], states=["sea", "land"])
    np.testing.assert_array_equal(panels["x, most probable state"], 1)
    np.testing.assert_allclose(panels["x, error probability"], 0.25)


def test_integer_mode_panel_shows_value_not_state_index(build_panels):
    panels = build_panels("dist: 'discrete_uniform(3, 5)'", [3, 5], {"x": np.full((9, 8), 2)})
    np.testing.assert_array_equal(panels["x, mode"], 5)


def test_image_origin_is_at_top(tmp_path):
    values = np.ones((8, 8))
    values[:4] = 0
    draw_images([ImagePanel("$ odd_{title", values)], tmp_path / "image.png")
    pixels = np.asarray(Image.open(tmp_path / "image.png").convert("L"))
    height, width = pixels.shape
    assert (pixels[height // 4, width // 2], pixels[2 * height // 3, width // 2]) == (0, 255)


def test_run_imputes_masked_pixels(write_spec, pgm):
    np.save("a.npy", np.where(OBSERVED_IMAGE == 5, np.nan, OBSERVED_IMAGE))
    spec_path = write_spec("""
    data: {a: {file: a.npy, plate: [row, col]}}
    nodes: {mu: 'normal(0, 100)', y: {dist: 'normal(mu, 20)', observed: a}}
    """)
    pgm("run", spec_path, "--out", "out", "--plot-format", "svg")
    svg_text = (spec_path.parent / "out/image.svg").read_text()
    assert "y, observed (orange: missing)" in svg_text and "y, mean -->" in svg_text
