"""Write the plate diagram in the format given by the file extension."""

from collections.abc import Callable
from pathlib import Path

from pgmcli.errors import InputError, format_names
from pgmcli.report.diagram.dot import render_dot
from pgmcli.report.diagram.graphviz import compute_layout, render_scene
from pgmcli.report.diagram.mermaid import render_mermaid
from pgmcli.report.diagram.outline import Diagram
from pgmcli.report.diagram.scene import Scene, build_scene
from pgmcli.report.diagram.svg import render_svg
from pgmcli.report.diagram.tikz import render_tikz

ENCODERS: dict[str, Callable[[Scene], bytes]] = {
    ".svg": lambda scene: render_svg(scene, compute_layout(scene)).encode(),
    ".png": lambda scene: render_scene(scene, "png"),
    ".pdf": lambda scene: render_scene(scene, "pdf"),
    ".dot": lambda scene: render_dot(scene).encode(),
    ".mmd": lambda scene: render_mermaid(scene).encode(),
    ".tex": lambda scene: render_tikz(scene, compute_layout(scene)).encode(),
}


def write_diagram(diagram: Diagram, path: Path) -> None:
    encoder = ENCODERS.get(path.suffix.lower())
    if encoder is None:
        message = f"cannot determine the diagram format from the extension of `{path.name}`"
        raise InputError(message, hint=f"use one of the extensions {format_names(ENCODERS)}")
    path.write_bytes(encoder(build_scene(diagram)))
