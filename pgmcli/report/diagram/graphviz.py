"""Lay out and render a scene with the Graphviz library bundled in pygraphviz."""

import ctypes
import functools
import importlib.util
import json
import os
import threading
from dataclasses import dataclass
from pathlib import Path

from pgmcli.report.diagram.dot import render_dot
from pgmcli.report.diagram.scene import Scene

Point = tuple[float, float]

# Resolution in DPI and maximum side in inches: Cairo and PDF viewers fail on larger pages.
PAGE_LIMITS = {"png": "-Gdpi=200 -Gsize=25", "pdf": "-Gsize=190 -Gmargin=0"}
SYSTEM_FONTS = b"/usr/share/fonts"
MAX_BUNDLED_CHARACTER = "\u052f"  # the end of the Cyrillic blocks

_graphviz_lock = threading.Lock()  # Graphviz has global state


@dataclass(frozen=True)
class EdgeRoute:
    control_points: list[Point]  # the start point, then three points per cubic Bezier segment
    arrow_tip: Point | None  # the arrowhead's base is the last control point


@dataclass(frozen=True)
class GraphLayout:
    """Coordinates are in points, with the origin at the bottom left."""

    size: Point
    centres: dict[str, Point]
    bounding_boxes: dict[str, tuple[Point, Point]]  # bottom left and top right of each cluster
    routes: list[EdgeRoute]


def render_scene(scene: Scene, output_format: str) -> bytes:
    import pygraphviz

    source = render_dot(scene)
    needs_system_fonts = any(char > MAX_BUNDLED_CHARACTER and char.isalpha() for char in source)
    with _graphviz_lock:
        _configure_fonts(needs_system_fonts)
        graph = pygraphviz.AGraph(string=source)
        # The DOT source selects the engine. Passing one here would print a warning about large graphs.
        graph.has_layout = True
        return graph.draw(format=output_format, args=PAGE_LIMITS.get(output_format, ""))


def compute_layout(scene: Scene) -> GraphLayout:
    def parse_point(text: str) -> Point:
        x, y = text.split(",")[-2:]
        return float(x), float(y)

    def parse_route(text: str) -> EdgeRoute:
        tokens = text.split()
        arrow_tip = parse_point(tokens.pop(0)) if tokens[0].startswith("e") else None
        return EdgeRoute([parse_point(token) for token in tokens], arrow_tip)

    layout_json = json.loads(render_scene(scene, "json0"))
    objects = layout_json.get("objects", [])
    centres = {item["name"]: parse_point(item["pos"]) for item in objects if "pos" in item}
    boxes = {item["name"]: item["bb"] for item in objects if "bb" in item}
    corners = {name: (parse_point(box.rsplit(",", 2)[0]), parse_point(box)) for name, box in boxes.items()}
    routes = [parse_route(edge["pos"]) for edge in layout_json.get("edges", [])]
    return GraphLayout(parse_point(layout_json["bb"]), centres, corners, routes)


@functools.cache
def _configure_fonts(with_system_fonts: bool) -> None:
    """Register matplotlib's bundled fonts with Graphviz, so that Greek renders without system fonts.

    This also stops the wheel's fontconfig from reading the system configuration, which causes a warning if it
    is newer. System fonts are slow to scan, so `with_system_fonts` is set only for other scripts.
    """
    from pygraphviz import _graphviz

    library = ctypes.CDLL(_graphviz.__file__)
    module_spec = importlib.util.find_spec("matplotlib")
    if not hasattr(library, "FcConfigCreate") or module_spec is None or module_spec.origin is None:
        return  # this build of Graphviz uses the platform's fonts
    library.FcConfigCreate.restype = ctypes.c_void_p
    config = ctypes.c_void_p(library.FcConfigCreate())
    font_directory = Path(module_spec.origin).parent / "mpl-data" / "fonts" / "ttf"
    for name in ("STIXGeneral.ttf", "STIXGeneralItalic.ttf", "DejaVuSans.ttf", "DejaVuSans-Oblique.ttf"):
        library.FcConfigAppFontAddFile(config, os.fsencode(font_directory / name))
    if with_system_fonts:
        library.FcConfigAppFontAddDir(config, SYSTEM_FONTS)
    library.FcConfigSetCurrent(config)
