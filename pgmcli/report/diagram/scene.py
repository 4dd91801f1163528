"""Build a format-independent scene: a glyph per node and a cluster per plate. Sizes are in points."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pgmcli.report.diagram.outline import Diagram, DiagramNode, DiagramNodeKind, Edges
from pgmcli.report.text.formatting import sanitise_text, truncate_text
from pgmcli.report.text.mathtext import TextLine, TextSpan, estimate_width_ems, typeset_label

FONT = "STIXGeneral,Times New Roman,Times,serif"
DIAMETER = 50.0
MARKER_SIZES = {"fixed": 6.0, "factor": 9.0}
RING_GAP = 4.0  # between the two outlines of a deterministic node; hard-coded in Graphviz
SYMBOL_FONT_SIZE, TEXT_FONT_SIZE, MIN_FONT_SIZE = 17.0, 12.0, 10.0
LINE_SPACING = 1.15
WIDTH_FACTORS = (1.15, 1.3, 1.7)  # by line count; allows for the ellipse's curvature and for a wider font
LABEL_GAP = 5.0
OBSERVED_FILL, PLATE_COLOUR = "#cfcfcf", "#555555"


@dataclass(frozen=True)
class Glyph:
    id: str  # generated, so that user input is never an identifier
    name: str
    kind: DiagramNodeKind
    lines: tuple[TextLine, ...]
    font_size: float
    width: float
    height: float
    label_side: Literal["inside", "above", "right"]

    @property
    def text_width(self) -> float:
        return max(map(estimate_width_ems, self.lines)) * WIDTH_FACTORS[0] * self.font_size

    @property
    def text_height(self) -> float:
        return len(self.lines) * self.font_size * LINE_SPACING

    @property
    def label_offset(self) -> tuple[float, float]:
        """The offset from the glyph's centre to its label's centre, with y increasing upwards."""
        if self.label_side == "above":
            return 0.0, (self.height + self.text_height) / 2 + LABEL_GAP
        if self.label_side == "right":
            return (self.width + self.text_width) / 2 + LABEL_GAP, 0.0
        return 0.0, 0.0

    def format_html_label(self, format_text: Callable[[str], str], convert_case: Callable[[str], str]) -> str:
        """Return the label as HTML, with `format_text` applied to the text and `convert_case` to the tags."""

        def format_span(span: TextSpan) -> str:
            text = format_text(span.text)
            for tag in map(convert_case, ["i"] * span.italic + {-1: ["sub"], 0: [], 1: ["sup"]}[span.level]):
                text = f"<{tag}>{text}</{tag}>"
            return text

        return convert_case("<br/>").join("".join(map(format_span, line)) for line in self.lines)


@dataclass
class PlateCluster:
    id: str
    caption: str
    glyphs: list[Glyph] = field(default_factory=list)
    subclusters: dict[str, PlateCluster] = field(default_factory=dict)  # keyed by plate name

    def iter_descendants(self) -> Iterator[PlateCluster]:
        for cluster in self.subclusters.values():
            yield cluster
            yield from cluster.iter_descendants()

    def format_contents(
        self,
        format_glyph: Callable[[Glyph], str],
        format_header: Callable[[PlateCluster], list[str]],
        end: str,
    ) -> list[str]:
        """Return an indented line per glyph, then each subcluster between its header and `end`."""
        lines = list(map(format_glyph, self.glyphs))
        for cluster in self.subclusters.values():
            contents = cluster.format_contents(format_glyph, format_header, end)
            lines += [*format_header(cluster), *contents, end]
        return [f"  {line}" for line in lines]


@dataclass(frozen=True)
class Scene:
    title: str
    glyphs: tuple[Glyph, ...]
    root: PlateCluster  # contains the top-level glyphs and clusters
    directed_edges: Edges  # pairs of glyph ids
    undirected_edges: Edges


def build_scene(diagram: Diagram) -> Scene:
    heads = {head for _, head in diagram.directed_edges}.union(*diagram.undirected_edges)
    glyphs = {n.name: _make_glyph(f"n{index}", n, n.name in heads) for index, n in enumerate(diagram.nodes)}
    directed = tuple((glyphs[tail].id, glyphs[head].id) for tail, head in diagram.directed_edges)
    undirected = tuple((glyphs[tail].id, glyphs[head].id) for tail, head in diagram.undirected_edges)
    root = _nest_clusters(diagram, glyphs)
    return Scene(sanitise_text(diagram.title), tuple(glyphs.values()), root, directed, undirected)


def _nest_clusters(diagram: Diagram, glyphs: dict[str, Glyph]) -> PlateCluster:
    """Assign each glyph to the clusters of exactly its plates, with the plate of most nodes outermost.

    If two plates overlap partially, the one with fewer nodes gets two clusters: one nested, one not.
    """
    sizes = dict(diagram.plates)
    node_counts = Counter(plate for node in diagram.nodes for plate in set(node.plates))
    nesting_order = sorted(sizes, key=lambda plate: -node_counts[plate])
    root = PlateCluster("page", "")
    cluster_count = 0
    for node in diagram.nodes:
        cluster = root
        for plate in sorted(set(node.plates), key=nesting_order.index):
            if plate not in cluster.subclusters:
                cluster_count += 1
                caption = f"{truncate_text(sanitise_text(plate), 40)} ({sizes[plate]:,})"
                cluster.subclusters[plate] = PlateCluster(f"cluster{cluster_count}", caption)
            cluster = cluster.subclusters[plate]
        cluster.glyphs.append(glyphs[node.name])
    return root


def _make_glyph(glyph_id: str, node: DiagramNode, has_incoming_edge: bool) -> Glyph:
    line = typeset_label(node.name, node.label)
    is_text = len(line) == 1 and len(line[0].text) > 2
    lines = _wrap_span(line[0]) if is_text else (line,)
    font_size = TEXT_FONT_SIZE if is_text else SYMBOL_FONT_SIZE
    name = sanitise_text(node.name)
    if size := MARKER_SIZES.get(node.kind):
        side: Literal["above", "right"] = "right" if has_incoming_edge else "above"
        return Glyph(glyph_id, name, node.kind, lines, min(font_size, 15.0), size, size, side)

    # Reduce the font size to fit a circle; at the minimum size, increase the width but not the height.
    ring_width = 2 * RING_GAP if node.kind == "deterministic" else 0.0
    width_ems = max(map(estimate_width_ems, lines)) * WIDTH_FACTORS[len(lines) - 1]
    padding, height = 5.0 + ring_width, DIAMETER + ring_width / 2
    font_size = round(max(MIN_FONT_SIZE, min(font_size, (height - padding) / max(width_ems, 1))), 1)
    required_width = width_ems * font_size + padding
    width = required_width + 6 if required_width > height + 2 else height
    return Glyph(glyph_id, name, node.kind, lines, font_size, width, height, "inside")


def _wrap_span(span: TextSpan) -> tuple[TextLine, ...]:
    """Wrap `span` into at most three lines, breaking at spaces and after underscores."""
    text = truncate_text(span.text, 54)
    if len(text) <= 9:
        return ([span],)
    width = max(9, len(text) // 3, min(18, max(map(len, text.replace("_", "_ ").split()), default=0)))
    # textwrap breaks at tabs, and sanitised text contains no other tabs
    breakable_text = text.replace("_", "_\t")
    while len(rows := textwrap.wrap(breakable_text, width, expand_tabs=False, replace_whitespace=False)) > 3:
        width += 1
    return tuple([span._replace(text=row.replace("\t", ""))] for row in rows) or ([span],)
