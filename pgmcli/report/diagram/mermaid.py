"""Serialise a scene as a Mermaid flowchart. The viewer computes the layout."""

from pgmcli.report.diagram.scene import OBSERVED_FILL, PLATE_COLOUR, Glyph, PlateCluster, Scene

# Mermaid has no external labels, so a dot or a square is a character in a borderless node.
SHAPES = {"latent": '(("{}"))', "observed": '(("{}"))', "deterministic": '((("{}")))'}
SHAPES |= {"fixed": '["{}<br/>●"]', "factor": '["■ {}"]'}
CLASSES = {
    "latent,deterministic": "fill:#ffffff,stroke:#000000,color:#000000",
    "observed": f"fill:{OBSERVED_FILL},stroke:#000000,color:#000000",
    "fixed,factor": "fill:none,stroke:none",
}


def render_mermaid(scene: Scene) -> str:
    clusters = scene.root.iter_descendants()
    lines = ["flowchart TB", *([f"  accTitle: {_escape_text(scene.title)}"] if scene.title.strip() else [])]
    lines += scene.root.format_contents(_format_glyph, _format_cluster_header, "end")
    lines += [f"  {tail} --> {head}" for tail, head in scene.directed_edges]
    lines += [f"  {tail} --- {head}" for tail, head in scene.undirected_edges]
    lines += [f"  classDef {kinds} {style}" for kinds, style in CLASSES.items()]
    lines += [f"  style {cluster.id} fill:none,stroke:{PLATE_COLOUR}" for cluster in clusters]
    return "\n".join(lines) + "\n"


def _format_glyph(glyph: Glyph) -> str:
    label = glyph.format_html_label(_escape_text, str.lower)
    return f"{glyph.id}{SHAPES[glyph.kind].format(label)}:::{glyph.kind}"


def _format_cluster_header(cluster: PlateCluster) -> list[str]:
    return [f'subgraph {cluster.id} ["{_escape_text(cluster.caption)}"]']


def _escape_text(text: str) -> str:
    """Escape the ASCII punctuation in `text`, most of which is Mermaid, Markdown or HTML syntax."""
    return "".join(c if c.isalnum() or c in " ,()" or not c.isascii() else f"#{ord(c)};" for c in text)
