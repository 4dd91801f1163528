"""Serialise a scene in Graphviz's DOT language."""

import html
import unicodedata
from graphlib import CycleError, TopologicalSorter

from pgmcli.report.diagram import scene as theme
from pgmcli.report.diagram.scene import Glyph, PlateCluster, Scene

POINTS_PER_INCH = 72
MAX_SPLINE_LAYOUT_SIZE = 600
MAX_SPRING_LAYOUT_SIZE = 1_000  # for Markov networks, which have no topological order
MAX_VORONOI_SIZE = 150  # overlap removal is slow
MAX_LAYERED_LAYOUT_SIZE = 6_000
MAX_LAYERED_CYCLES = 400  # edges beyond a spanning tree, which slow down crossing minimisation
STYLES = {"latent": "shape=ellipse", "observed": f'shape=ellipse, fillcolor="{theme.OBSERVED_FILL}"'}
STYLES |= {"deterministic": "shape=ellipse, peripheries=2"}
STYLES |= {"fixed": "shape=circle, fillcolor=black", "factor": "shape=square, fillcolor=black"}


def render_dot(scene: Scene) -> str:
    font = f'fontname="{theme.FONT}"'
    lines = [
        "digraph model {",
        f"  // {scene.title} ",
        f"  graph [{_select_layout_options(scene)}, {font}, fontsize={theme.TEXT_FONT_SIZE:g}, pad=0.1];",
        f"  node [{font}, fixedsize=shape, style=filled, fillcolor=white, margin=0];",
        "  edge [arrowsize=0.75];",
        *scene.root.format_contents(_format_glyph, _format_cluster_header, "}"),
        *(f"  {tail} -> {head};" for tail, head in scene.directed_edges),
        *(f"  {tail} -> {head} [dir=none];" for tail, head in scene.undirected_edges),
    ]
    return "\n".join([*lines, "}\n"])


def _select_layout_options(scene: Scene) -> str:
    """Return DOT attributes for a layered layout, or for a clustered grid if `scene` is too large."""
    has_only_circles = not scene.root.subclusters and all(g.label_side == "inside" for g in scene.glyphs)
    is_undirected = scene.undirected_edges and not scene.directed_edges
    if is_undirected and has_only_circles and len(scene.glyphs) <= MAX_SPRING_LAYOUT_SIZE:
        overlap = "voronoi" if len(scene.glyphs) <= MAX_VORONOI_SIZE else "true, maxiter=100, scale=2"
        return f'layout=neato, overlap={overlap}, sep="+8", splines=line, outputorder=edgesfirst'
    edges = scene.directed_edges + scene.undirected_edges
    size = _estimate_layered_size(scene, edges)
    cycle_count = len(edges) - len({endpoint for edge in edges for endpoint in edge})
    if size > MAX_LAYERED_LAYOUT_SIZE or cycle_count > MAX_LAYERED_CYCLES:
        return "layout=osage, pack=30, splines=line, outputorder=edgesfirst"
    options = "layout=dot, nodesep=0.3, ranksep=0.4"
    return options if size <= MAX_SPLINE_LAYOUT_SIZE else f"{options}, splines=line, nslimit=0.2, mclimit=0.1"


def _estimate_layered_size(scene: Scene, edges: tuple[tuple[str, str], ...]) -> int:
    """Estimate the node count of `dot`, which adds a virtual node where an edge crosses a rank."""
    parents: dict[str, list[str]] = {glyph.id: [] for glyph in scene.glyphs}
    for tail, head in edges:
        parents[head].append(tail)
    try:
        order = list(TopologicalSorter(parents).static_order())
    except CycleError:  # undirected edges may form a cycle
        order = list(parents)
    ranks: dict[str, int] = {}
    for node in order:
        ranks[node] = 1 + max((ranks.get(parent, 0) for parent in parents[node]), default=0)
    return len(ranks) + sum(abs(ranks[head] - ranks[tail]) for tail, head in edges)


def _format_glyph(glyph: Glyph) -> str:
    inset = 2 * theme.RING_GAP if glyph.kind == "deterministic" else 0
    width, height = ((length - inset) / POINTS_PER_INCH for length in (glyph.width, glyph.height))
    size = f"width={width:.3f}, height={height:.3f}, fontsize={glyph.font_size:g}"
    return f"{glyph.id} [{STYLES[glyph.kind]}, {size}, label=<{_format_label(glyph)}>];"


def _format_cluster_header(cluster: PlateCluster) -> list[str]:
    padding = "&nbsp;" * (len(cluster.caption) // 3)  # allows for a wider font in the viewer
    label = f"label=<{padding}{_escape_text(cluster.caption)}>, labelloc=b, labeljust=r"
    border = f'style=rounded, margin=14, color="{theme.PLATE_COLOUR}"'
    return [f"subgraph {cluster.id} {{", f"  graph [{label}, {border}];"]


def _format_label(glyph: Glyph) -> str:
    """Return the HTML label of `glyph`. An empty cell offsets an external one, as Graphviz centres it."""
    text = glyph.format_html_label(_format_span_text, str.upper)
    if glyph.label_side == "inside":
        return text
    if glyph.label_side == "above":
        spacer_size = round(glyph.text_height + glyph.height + 2 * theme.LABEL_GAP)
        rows = f'<TR><TD>{text}</TD></TR><TR><TD HEIGHT="{spacer_size}"></TD></TR>'
    else:
        spacer_size = round(glyph.text_width + glyph.width + 2 * theme.LABEL_GAP)
        rows = f'<TR><TD WIDTH="{spacer_size}"></TD><TD>{text}</TD></TR>'
    return f'<TABLE BORDER="0" CELLPADDING="0" CELLSPACING="0">{rows}</TABLE>'


def _format_span_text(text: str) -> str:
    has_accent = any(map(unicodedata.combining, text))  # STIX accents overlap tall letters
    return f'<FONT FACE="DejaVu Sans">{_escape_text(text)}</FONT>' if has_accent else _escape_text(text)


def _escape_text(text: str) -> str:
    # Graphviz expands \N and \G even in HTML labels, and its parser rejects some bare brackets.
    return html.escape(text).replace("\\", "\\\\").replace("]", "&#93;")
