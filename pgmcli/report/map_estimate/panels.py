"""Build the image panels of a MAP estimate: the observations and the reconstruction."""

from dataclasses import replace

import numpy as np

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Expr, toposort
from pgmcli.expr.ops.indexing import Take
from pgmcli.model import Node
from pgmcli.model.plates import get_plate_axes
from pgmcli.model.values import Numeric
from pgmcli.optimise.result import FittedModel
from pgmcli.report.figures import images
from pgmcli.report.figures.images import ImagePanel, compute_finite_range, is_image, make_observed_panel
from pgmcli.report.map_estimate.residuals import evaluate_at_mode, is_determined_by_mode


def build_reconstruction_panels(fit_result: FittedModel) -> list[ImagePanel]:
    """Return a row of panels per image that has observations, then per other latent or saved image."""
    model = fit_result.model
    nodes = [node for node in model.declared_nodes if is_image(node) and isinstance(node.value, Numeric)]
    candidates = (node for node in nodes if not node.is_observed and node.expr.is_variable)
    latents = {node.expr: node for node in candidates if is_determined_by_mode(fit_result, node.expr)}
    data_panels: dict[Node, list[ImagePanel]] = {}
    for node in model.declared_nodes:
        if node.observation:
            subexprs = toposort(node.dist.get_arguments(), lambda e: e.is_variable and e not in latents)
            for image in (latents[expr] for expr in subexprs if expr in latents):
                data_panels.setdefault(image, []).extend(_make_data_panels(node, image, subexprs))
    saved_names = {name.text for name in model.spec.report.save}
    for node in latents.values():
        if node.distribution or node.name in saved_names:
            data_panels.setdefault(node, [])
    rows = [_make_panel_row(fit_result, node, panels[:2]) for node, panels in data_panels.items()]
    return images.assign_panel_rows(rows)


def _make_data_panels(node: Node, image: Node, subexprs: list[Expr]) -> list[ImagePanel]:
    """Return a panel of the observed array, or of scattered observations averaged per pixel."""
    assert node.observation
    if set(node.plates) == set(image.plates):
        return [make_observed_panel(node, image)]
    lookups = [expr for expr in subexprs if isinstance(expr.op, Take) and expr.args[0] is image.expr]
    if len(lookups) != 1 or not isinstance(op := lookups[0].op, Take):
        return []
    indices = dict(zip(op.axes, lookups[0].args[1:], strict=True))
    if len(indices) != 2 or not all(i.is_fixed and set(i.axes) <= set(node.axes) for i in indices.values()):
        return []
    values, axes = evaluate_fixed(node.observation.values, node.axes), get_plate_axes(image.plates)
    finite_mask = np.isfinite(values)
    pixels = tuple(evaluate_fixed(indices[axis], node.axes)[finite_mask].astype(np.intp) for axis in axes)
    sums, counts = np.zeros((2, *(axis.size for axis in axes)))
    np.add.at(sums, pixels, values[finite_mask])
    np.add.at(counts, pixels, 1)
    return [ImagePanel(f"{node.name}, observed", sums / np.where(counts, counts, np.nan))]


def _make_panel_row(fit_result: FittedModel, node: Node, data_panels: list[ImagePanel]) -> list[ImagePanel]:
    mode = evaluate_at_mode(fit_result, node.expr, get_plate_axes(node.plates))
    limits = compute_finite_range(mode, *(panel.values for panel in data_panels))
    row = [replace(panel, limits=limits) for panel in (*data_panels, ImagePanel(f"{node.name}, mode", mode))]
    for estimate in fit_result.estimates:
        if estimate.name == node.name and np.isfinite(estimate.sd).all():
            row.append(images.make_uncertainty_panel(f"{node.name}, sd", estimate.sd.reshape(mode.shape)))
    return row
