"""Serialise a scene as SVG.

Graphviz's SVG output positions each subscript absolutely for one font, with a baseline shift that some
browsers ignore. Here a label is a single centred text element, which renders correctly in any font.
"""

from collections.abc import Iterator
from html import escape

from pgmcli.report.diagram import scene as theme
from pgmcli.report.diagram.graphviz import EdgeRoute, GraphLayout
from pgmcli.report.diagram.scene import FONT, LINE_SPACING, PLATE_COLOUR, RING_GAP, Glyph, Scene
from pgmcli.report.text.mathtext import SCRIPT_SCALE, TextLine

MARGIN = 8
FILLS = {"observed": theme.OBSERVED_FILL, "fixed": "black", "factor": "black"}
BASELINE_SHIFT_EMS = {-1: 0.22, 0: 0.0, 1: -0.38}
ARROWHEAD = (
    '<marker id="arrow" viewBox="0 -3 9 6" markerWidth="9" markerHeight="6" orient="auto">'
    '<path d="M0,-3 L9,0 L0,3 z"/></marker>'
)


def render_svg(scene: Scene, layout: GraphLayout) -> str:
    """Return `scene` as SVG. The y coordinates of `layout` are negated, as SVG's y axis points down."""
    width, height = (side + 2 * MARGIN for side in layout.size)
    left, top = -MARGIN, MARGIN - height
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}pt" height="{height:g}pt" '
        f'viewBox="{left} {top:g} {width:g} {height:g}" font-family="{FONT}" text-anchor="middle">',
        f"<title>{escape(scene.title)}</title>",
        f"<defs>{ARROWHEAD}</defs>",
        f'<rect x="{left}" y="{top:g}" width="{width:g}" height="{height:g}" fill="white"/>',
    ]
    for cluster in scene.root.iter_descendants():
        (x0, y0), (x1, y1) = layout.bounding_boxes[cluster.id]
        lines.append(
            f'<g class="plate"><rect x="{x0:g}" y="{-y1:g}" width="{x1 - x0:g}" height="{y1 - y0:g}" rx="8" '
            f'fill="none" stroke="{PLATE_COLOUR}"/><text x="{x1 - 8:g}" y="{-y0 - 8:g}" text-anchor="end" '
            f'font-size="{theme.TEXT_FONT_SIZE:g}">{escape(cluster.caption)}</text></g>'
        )
    lines += map(_format_edge, layout.routes)
    for glyph in scene.glyphs:
        x, y = layout.centres[glyph.id]
        contents = "".join([*_format_outlines(glyph), *_format_label(glyph)])
        title = f"<title>{escape(glyph.name)}</title>"
        lines.append(f'<g class="{glyph.kind}" transform="translate({x:g} {-y:g})">{title}{contents}</g>')
    return "\n".join([*lines, "</svg>\n"])


def _format_edge(route: EdgeRoute) -> str:
    start, *control_points = (f"{x:g},{-y:g}" for x, y in route.control_points)
    marker = ' marker-end="url(#arrow)"' if route.arrow_tip else ""
    return f'<path class="edge" d="M{start} C{" ".join(control_points)}" fill="none" stroke="black"{marker}/>'


def _format_outlines(glyph: Glyph) -> Iterator[str]:
    style = f'fill="{FILLS.get(glyph.kind, "white")}" stroke="black"'
    rx, ry = glyph.width / 2, glyph.height / 2
    if glyph.kind == "factor":
        yield f'<rect x="{-rx:g}" y="{-ry:g}" width="{glyph.width:g}" height="{glyph.height:g}" {style}/>'
        return
    yield f'<ellipse rx="{rx:g}" ry="{ry:g}" {style}/>'
    if glyph.kind == "deterministic":
        yield f'<ellipse rx="{rx - RING_GAP:g}" ry="{ry - RING_GAP:g}" {style}/>'


def _format_label(glyph: Glyph) -> Iterator[str]:
    x, y = glyph.label_offset
    for line_index, line in enumerate(glyph.lines):
        baseline = ((line_index - (len(glyph.lines) - 1) / 2) * LINE_SPACING + 0.26) * glyph.font_size - y
        spans = "".join(_format_spans(line, glyph.font_size))
        coordinates = f'x="{x:.1f}" y="{baseline:.1f}"'
        yield f'<text {coordinates} font-size="{glyph.font_size:g}" xml:space="preserve">{spans}</text>'


def _format_spans(line: TextLine, font_size: float) -> Iterator[str]:
    level = 0
    for span in line:
        style = ' font-style="italic"' if span.italic else ""
        if span.level:
            style += f' font-size="{font_size * SCRIPT_SCALE:.1f}"'
        if span.level != level:
            style += f' dy="{(BASELINE_SHIFT_EMS[span.level] - BASELINE_SHIFT_EMS[level]) * font_size:.1f}"'
        level = span.level
        yield f"<tspan{style}>{escape(span.text)}</tspan>"
