"""Serialise a scene as a standalone LaTeX document that uses TikZ."""

from itertools import batched

from pgmcli.report.diagram.graphviz import GraphLayout, Point
from pgmcli.report.diagram.scene import LINE_SPACING, RING_GAP, TEXT_FONT_SIZE, Glyph, Scene
from pgmcli.report.text.latex import escape_latex, format_latex_line

MAX_SIDE_LENGTH = 14_000  # TeX's maximum dimension is 16,383 points
FONT_SCALE = 0.9  # Computer Modern is wider than the Times for which nodes are sized
PREAMBLE = r"""\RequirePackage{fix-cm}
\documentclass[tikz, border=8pt]{standalone}
\usepackage{amstext}
\usetikzlibrary{arrows.meta}
\tikzset{
  latent/.style={fill=white},
  observed/.style={fill=black!19},
  deterministic/.style={fill=white},
  fixed/.style={fill=black},
  factor/.style={fill=black},
  plate/.style={black!67, rounded corners=8pt},
  arrow/.style={-{Triangle[length=7pt, width=5pt]}},
  link/.style={},
}
\begin{document}"""


def render_tikz(scene: Scene, layout: GraphLayout) -> str:
    scale = min(1.0, MAX_SIDE_LENGTH / max(*layout.size, 1))

    def format_point(point: Point) -> str:
        return f"({point[0] * scale:.2f},{point[1] * scale:.2f})"

    def format_node(option: str, font_size: float, position: Point, text: str) -> str:
        size = font_size * (scale * FONT_SCALE)
        font = rf"\fontsize{{{size:.2f}}}{{{size * LINE_SPACING:.2f}}}\selectfont"
        return rf"\node[{option}, font={font}] at {format_point(position)} {{{text}}};"

    def format_outlines(glyph: Glyph, x: float, y: float) -> list[str]:
        rx, ry = glyph.width / 2, glyph.height / 2
        if glyph.kind == "factor":
            return [f"{format_point((x - rx, y - ry))} rectangle {format_point((x + rx, y + ry))}"]
        insets = (0, RING_GAP) if glyph.kind == "deterministic" else (0,)
        radii = (f"{(rx - inset) * scale:.2f} and {(ry - inset) * scale:.2f}" for inset in insets)
        return [f"{format_point((x, y))} ellipse ({pair})" for pair in radii]

    lines = [f"% {escape_latex(scene.title[:200])}", PREAMBLE]
    lines.append(rf"\begin{{tikzpicture}}[x=1pt, y=1pt, inner sep=0pt, line width={0.8 * scale:.2f}pt]")
    for cluster in scene.root.iter_descendants():
        bottom_left, top_right = layout.bounding_boxes[cluster.id]
        position = top_right[0] - 6, bottom_left[1] + 8
        lines.append(rf"\draw[plate] {format_point(bottom_left)} rectangle {format_point(top_right)};")
        lines.append(format_node("anchor=base east", TEXT_FONT_SIZE, position, escape_latex(cluster.caption)))
    for route in layout.routes:
        start, *points = map(format_point, route.control_points)
        segments = "".join(f" .. controls {a} and {b} .. {c}" for a, b, c in batched(points, 3, strict=True))
        arrow_tip = f" -- {format_point(route.arrow_tip)}" if route.arrow_tip else ""
        lines.append(rf"\draw[{'arrow' if arrow_tip else 'link'}] {start}{segments}{arrow_tip};")
    for glyph in scene.glyphs:
        (x, y), (dx, dy) = layout.centres[glyph.id], glyph.label_offset
        lines += [rf"\draw[{glyph.kind}] {outline};" for outline in format_outlines(glyph, x, y)]
        label = r"\\ ".join(map(format_latex_line, glyph.lines))
        lines.append(format_node("align=center", glyph.font_size, (x + dx, y + dy), label))
    return "\n".join([*lines, r"\end{tikzpicture}", r"\end{document}", ""])
