"""Select the nodes with two plates that are displayed as images, and draw them as a grid of panels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array
from pgmcli.infer.posterior import Posterior
from pgmcli.labels import parse_number
from pgmcli.model import ModelIR, Node
from pgmcli.model.plates import get_plate_axes
from pgmcli.report.figures.common import mpl
from pgmcli.report.figures.common.mpl import escape_text
from pgmcli.target.draws import NodeDraws

PANEL_SIZE, GAP, TOP_MARGIN, BOTTOM_MARGIN, BAR_HEIGHT = 2.6, 0.3, 0.32, 0.5, 0.09  # inches
MAX_ASPECT_RATIO = 4  # a more elongated image is drawn with non-square pixels
MAX_STATE_LABELS = 8
MIN_IMAGE_SIZE = 8
MAX_ROWS = 6
MISSING_COLOUR = "#f0b48c"


@dataclass(frozen=True)
class ImagePanel:
    title: str
    values: Array  # [row, column], row 1 at the top; NaN where missing
    row: int = 0  # the row in the figure
    limits: tuple[float, float] | None = None  # of the colour map; defaults to the range of `values`
    states: Sequence[str] | None = None  # if set, `values` are indices into it
    is_uncertainty: bool = False  # selects a separate colour map


def make_uncertainty_panel(title: str, values: Array) -> ImagePanel:
    return ImagePanel(title, values, limits=(0, compute_finite_range(values)[1]), is_uncertainty=True)


def compute_finite_range(*arrays: Array) -> tuple[float, float]:
    values = np.concatenate([array[np.isfinite(array)] for array in arrays])
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    return low, high if high > low else low + max(1.0, abs(low))


def draw_images(panels: Sequence[ImagePanel], path: Path, is_failed: bool = False) -> None:
    rows = [[panel for panel in panels if panel.row == row] for row in sorted({p.row for p in panels})]
    heights = [max(_compute_panel_size(panel)[1] for panel in row) for row in rows]
    width = max(GAP + max(map(len, rows)) * (PANEL_SIZE + GAP), 4.2 * is_failed)
    top = height = sum(heights) + len(rows) * (TOP_MARGIN + BOTTOM_MARGIN) + TOP_MARGIN * is_failed
    with mpl.open_figure(path, (width, height)) as figure:

        def add_axes(left: float, bottom: float, axes_width: float, axes_height: float) -> mpl.Axes:
            return figure.add_axes((left / width, bottom / height, axes_width / width, axes_height / height))

        if is_failed:
            top -= TOP_MARGIN
            figure.text(GAP / width, (top + 0.08) / height, mpl.FAILURE_WARNING, **mpl.WARNING_STYLE)
        for row, row_height in zip(rows, heights, strict=True):
            top -= TOP_MARGIN + row_height
            for column, panel in enumerate(row):
                left, size = GAP + column * (PANEL_SIZE + GAP), _compute_panel_size(panel)
                bar_width = PANEL_SIZE - 2 * BAR_HEIGHT
                bar_axes = add_axes(left + BAR_HEIGHT, top - 2 * BAR_HEIGHT, bar_width, BAR_HEIGHT)
                _draw_panel(panel, add_axes(left + (PANEL_SIZE - size[0]) / 2, top, *size), bar_axes)
            top -= BOTTOM_MARGIN


def _compute_panel_size(panel: ImagePanel) -> tuple[float, float]:
    shape = panel.values.shape
    height, width = (max(length, max(shape) / MAX_ASPECT_RATIO) * PANEL_SIZE / max(shape) for length in shape)
    return width, height


def _draw_panel(panel: ImagePanel, axes: mpl.Axes, colour_bar_axes: mpl.Axes) -> None:
    count = len(panel.states or ())
    low, high = (-0.5, count - 0.5) if count else panel.limits or compute_finite_range(panel.values)
    colour_map = mpl.colormaps["magma" if panel.is_uncertainty else "viridis" if count > 2 else "gray"]
    colour_map = (colour_map.resampled(count) if count else colour_map).with_extremes(bad=MISSING_COLOUR)
    image = axes.imshow(panel.values, cmap=colour_map, vmin=low, vmax=high, aspect="auto")
    if max(panel.values.shape) <= PANEL_SIZE * mpl.DPI:
        image.set_interpolation("nearest")
    axes.set(xticks=[], yticks=[])
    missing_note = " (orange: missing)" if np.isnan(panel.values).any() else ""
    axes.set_title(escape_text(panel.title, 40 - len(missing_note)) + missing_note, size=9.5, pad=5)
    colour_bar = axes.figure.colorbar(image, cax=colour_bar_axes, orientation="horizontal")
    if panel.states and count <= MAX_STATE_LABELS:
        colour_bar.set_ticks(range(count), labels=[escape_text(state, 40 // count) for state in panel.states])
    else:
        colour_bar.set_ticks(mpl.MaxNLocator(4))
    colour_bar_axes.tick_params(labelsize=8, length=2)


def is_image(node: Node) -> bool:
    return len(node.plates) == 2 and all(plate.size >= MIN_IMAGE_SIZE for plate in node.plates)


def build_image_panels(model: ModelIR, posterior: Posterior) -> list[ImagePanel]:
    """Return a row of panels per image node: the observations on its plates, then its estimates."""
    sorted_variables = sorted((*posterior.primary, *posterior.secondary), key=lambda variable: variable.size)
    variables = {variable.name: variable for variable in sorted_variables}
    images = [node for node in model.declared_nodes if is_image(node)]
    observed_nodes = [node for node in images if node.observation]
    rows, displayed_nodes = [], set()
    for node in (node for node in images if node.name in variables):
        candidates = [other for other in observed_nodes if set(other.plates) == set(node.plates)]
        matching_nodes = [node] if node.observation else candidates[:2]
        estimates = _make_estimate_panels(node, variables[node.name], _get_mode(model, node, posterior))
        rows.append([*(make_observed_panel(data_node, node) for data_node in matching_nodes), *estimates])
        displayed_nodes.update(matching_nodes)
    rows += [[make_observed_panel(node, node)] for node in observed_nodes if node not in displayed_nodes]
    return assign_panel_rows(rows)


def assign_panel_rows(rows: list[list[ImagePanel]]) -> list[ImagePanel]:
    return [replace(panel, row=index) for index, row in enumerate(rows[:MAX_ROWS]) for panel in row]


def make_observed_panel(node: Node, reference_node: Node) -> ImagePanel:
    """Return a panel of the observations of `node`, in the axis order of `reference_node`."""
    assert node.observation
    values = evaluate_fixed(node.observation.values, get_plate_axes(reference_node.plates))
    return ImagePanel(f"{node.name}, observed", values, states=node.state_labels)


def _get_mode(model: ModelIR, node: Node, posterior: Posterior) -> Array | None:
    """Return the mode of `node`, offset to match its draws, since a count need not start at 0."""
    if node.name not in posterior.modes or node.variable is None:
        return None
    min_value, _ = model.scope.state_ranges.get(node.variable, (0, 0))
    return posterior.modes[node.name].astype(float) + min_value


def _make_estimate_panels(node: Node, variable: NodeDraws, mode: Array | None) -> Iterator[ImagePanel]:
    name, states = node.name, variable.states
    state_values = np.array([parse_number(state) for state in states or ()], dtype=float)
    observed = make_observed_panel(node, node).values if node.observation else np.nan

    def fill_image(values: np.ndarray, fill_value: Array | float) -> Array:
        image = np.full([plate.size for plate in node.plates], fill_value)
        image.flat[slice(None) if variable.flat_indices is None else variable.flat_indices] = values
        return image

    if states and np.isnan(state_values).any():  # non-numeric states have no mean
        if mode is not None:
            yield ImagePanel(f"{name}, mode", mode, states=states)
        probabilities = variable.state_probabilities
        modal_states = fill_image(probabilities.argmax(axis=1), observed)
        yield ImagePanel(f"{name}, most probable state", modal_states, states=states)
        errors = fill_image(1 - probabilities.max(axis=1), 0.0)
        yield make_uncertainty_panel(f"{name}, error probability", errors)
        return
    if states:
        means = variable.state_probabilities @ state_values
        sds = np.sqrt((variable.state_probabilities * (state_values - means[:, None]) ** 2).sum(axis=1))
        observed = np.where(np.isnan(observed), np.nan, state_values[np.nan_to_num(observed).astype(int)])
    else:
        means = variable.draws.mean(axis=(0, 1)) if variable.mean is None else variable.mean
        sds = variable.draws.std(axis=(0, 1)) if variable.sd is None else variable.sd
    mean = fill_image(means, observed)
    limits = compute_finite_range(*([state_values] if states else [mean] if mode is None else [mean, mode]))
    if mode is not None:
        yield ImagePanel(f"{name}, mode", mode, limits=limits, states=states)
    yield ImagePanel(f"{name}, mean", mean, limits=limits)
    yield make_uncertainty_panel(f"{name}, sd", fill_image(sds, 0.0))
