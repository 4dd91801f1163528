import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from pgmcli.errors import InputError
from pgmcli.report.diagram.graphviz import compute_layout, render_scene
from pgmcli.report.diagram.outline import Diagram, DiagramNode
from pgmcli.report.diagram.scene import DIAMETER, build_scene
from pgmcli.report.diagram.write import ENCODERS, write_diagram
from pgmcli.report.text.mathtext import TextSpan, typeset_label

SVG_NAMESPACE = "{http://www.w3.org/2000/svg}"
CROSSED_DIAGRAM = Diagram(
    "Pupils and items",
    (
        DiagramNode("alpha", "fixed", ()),
        DiagramNode("theta", "latent", ("pupil",)),
        DiagramNode("difficulty", "latent", ("item",)),
        DiagramNode("p", "deterministic", ("pupil", "item")),
        DiagramNode("right", "observed", ("item", "pupil")),
        DiagramNode("tie", "factor", ()),
    ),
    (("alpha", "theta"), ("theta", "p"), ("difficulty", "p"), ("p", "right")),
    (("tie", "difficulty"),),
    (("pupil", 1200), ("item", 30)),
)
SPECIAL_STRINGS = [
    '"];x->y//',
    "<b>&lt;</b>",
    r"\N\G\input{x}",
    "$$#%^~_}",
    "a\nb\x1b[0m\x00",
    "[*`z`*]",
    "é中\\",
]


def build_special_character_diagram():
    nodes = [DiagramNode(f"v{index}", "latent", (text,), text) for index, text in enumerate(SPECIAL_STRINGS)]
    nodes += [
        DiagramNode(f"w{index}", "fixed", (), f"$x_1$ {text}") for index, text in enumerate(SPECIAL_STRINGS)
    ]
    return Diagram(
        "".join(SPECIAL_STRINGS), tuple(nodes), (), (), tuple((text, 2) for text in SPECIAL_STRINGS)
    )


def render_to_bytes(diagram, path):
    write_diagram(diagram, path)
    return path.read_bytes()


def extract_svg_texts(svg):
    return [
        "".join(element.itertext()) for element in ElementTree.fromstring(svg).iter(f"{SVG_NAMESPACE}text")
    ]


@pytest.mark.parametrize(
    ("name", "label", "expected"),
    [
        ("sigma", None, [TextSpan("σ", True)]),
        ("σ", None, [TextSpan("σ", True)]),
        ("mu_a", None, [TextSpan("μ", True), TextSpan("a", True, -1)]),
        ("tau_site", None, [TextSpan("τ", True), TextSpan("site", False, -1)]),
        ("beta0", None, [TextSpan("β", True), TextSpan("0", False, -1)]),
        ("Sigma", None, [TextSpan("Σ")]),
        ("log_rate", None, [TextSpan("log_rate")]),
        ("s", r"$\sigma_y^{2}$", [TextSpan("σ", True), TextSpan("y", True, -1), TextSpan("2", False, 1)]),
        ("t", r"$T_{\rm eff}$ hot", [TextSpan("T", True), TextSpan("eff", False, -1), TextSpan(" hot")]),
        ("s", r"$\frac{1}{2}$", [TextSpan(r"$\frac{1}{2}$")]),
        ("s", "$x_{$", [TextSpan("$x_{$")]),
        ("s", "$x", [TextSpan("$x")]),
    ],
)
def test_names_and_mathtext_are_typeset_as_spans(name, label, expected):
    assert typeset_label(name, label) == expected


@pytest.mark.parametrize("suffix", ENCODERS)
@pytest.mark.parametrize(
    "diagram", [CROSSED_DIAGRAM, build_special_character_diagram(), Diagram("", (), (), (), ())]
)
def test_each_format_is_written_without_console_output(suffix, diagram, tmp_path, capfd):
    file_signatures = {
        "svg": b"<svg",
        "png": b"\x89PNG",
        "pdf": b"%PDF",
        "dot": b"digraph",
        "mmd": b"flowchart",
        "tex": b"%",
    }
    assert render_to_bytes(diagram, tmp_path / f"g{suffix}").startswith(file_signatures[suffix[1:]])
    assert capfd.readouterr() == ("", "")


def test_unsupported_suffix_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"(?s)g\.gif.*\.svg"):
        write_diagram(CROSSED_DIAGRAM, tmp_path / "g.gif")
    assert not list(tmp_path.iterdir())


def test_node_kinds_have_distinct_glyphs(tmp_path):
    root = ElementTree.fromstring(render_to_bytes(CROSSED_DIAGRAM, tmp_path / "g.svg"))
    glyphs = {
        group.get("class"): tuple(
            (element.tag, element.get("fill")) for element in group if element.get("fill")
        )
        for group in root.iter(f"{SVG_NAMESPACE}g")
    }
    assert len({glyphs[node.kind] for node in CROSSED_DIAGRAM.nodes}) == 5
    edges = [path for path in root.iter(f"{SVG_NAMESPACE}path") if path.get("class") == "edge"]
    assert sorted("marker-end" in edge.attrib for edge in edges) == [False] + [True] * 4


def build_chain_with_common_parent(node_count=2000):
    nodes = [DiagramNode(f"x{index}", "latent", ("a", "b")[: index % 3]) for index in range(node_count)]
    edges = [(f"x{tail}", f"x{index}") for index in range(2, node_count) for tail in (0, index - 1)]
    return Diagram("", tuple(nodes), tuple(edges), (), (("a", 2), ("b", 3)))


@pytest.mark.parametrize("diagram", [CROSSED_DIAGRAM, build_chain_with_common_parent()])
def test_node_is_enclosed_only_by_declared_plates(diagram):
    scene = build_scene(diagram)
    layout = compute_layout(scene)
    for node, glyph in zip(diagram.nodes, scene.glyphs, strict=True):
        x, y = layout.centres[glyph.id]
        enclosing_plates = []
        for box in scene.root.iter_descendants():
            (left, bottom), (right, top) = layout.bounding_boxes[box.id]
            if left < x < right and bottom < y < top:
                enclosing_plates.append(box.caption.split()[0])
        assert sorted(enclosing_plates) == sorted(node.plates)


def test_long_name_has_bounded_glyph_size():
    (glyph,) = build_scene(Diagram("", (DiagramNode("very_long_" * 100, "latent", ()),), (), (), ())).glyphs
    assert glyph.height == DIAMETER
    assert glyph.width < 4 * DIAMETER


def test_special_characters_are_rendered_verbatim(tmp_path):
    diagram = build_special_character_diagram()
    for svg in (render_to_bytes(diagram, tmp_path / "g.svg"), render_scene(build_scene(diagram), "svg")):
        rendered_texts = [text.replace("\xa0", " ").strip() for text in extract_svg_texts(svg)]
        for text in SPECIAL_STRINGS:
            assert re.sub(r"[\x00-\x1f]", " ", text) + " (2)" in rendered_texts


def test_mermaid_labels_escape_user_markup(tmp_path):
    source = render_to_bytes(build_special_character_diagram(), tmp_path / "g.mmd").decode()
    labels = re.findall(r'"(.*)"', source)
    assert len(labels) == 3 * len(SPECIAL_STRINGS)
    for label in labels:
        assert re.fullmatch(r"(#\d+;|</?(i|sub)>|<br/>|[\w ,()●])*", label)


def test_tikz_escapes_user_commands(tmp_path):
    source = render_to_bytes(build_special_character_diagram(), tmp_path / "g.tex").decode("ascii")
    assert r"\input" not in source
    assert r"\textbackslash{}input\{x\}" in source


def has_latex():
    return shutil.which("kpsewhich") and subprocess.run(["kpsewhich", "standalone.cls"]).returncode == 0


@pytest.mark.parametrize("diagram", [CROSSED_DIAGRAM, build_special_character_diagram()])
def test_tikz_compiles(diagram, tmp_path):
    if not has_latex():
        pytest.skip("needs LaTeX with the standalone class")
    write_diagram(diagram, tmp_path / "g.tex")
    result = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "g.tex"], cwd=tmp_path, capture_output=True
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms always have fonts")
def test_greek_renders_without_system_fonts_or_matplotlib(tmp_path):
    (tmp_path / "fonts.conf").write_text("<fontconfig/>")
    script = """
import pathlib, sys
from pgmcli.report.diagram.outline import Diagram, DiagramNode
from pgmcli.report.diagram.write import write_diagram
write_diagram(Diagram("", (DiagramNode("sigma", "latent", ()),), (), (), ()), pathlib.Path("g.png"))
assert "matplotlib" not in sys.modules
"""
    environment = os.environ | {"FONTCONFIG_FILE": str(tmp_path / "fonts.conf")}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
    diagram = Diagram("", (DiagramNode("sigma", "latent", ()),), (), (), ())
    assert (tmp_path / "g.png").read_bytes() == render_to_bytes(diagram, tmp_path / "expected.png")
