"""Loads a spec file into a `Spec` record."""

from collections.abc import Callable
from pathlib import Path

from pgmcli.errors import Diagnostics, InputError, Location
from pgmcli.spec import sections
from pgmcli.spec.keys import SECTIONS
from pgmcli.spec.nodes import read_nodes
from pgmcli.spec.overrides import apply_overrides, apply_simulated_levels
from pgmcli.spec.parsers import parse_text, to_list
from pgmcli.spec.reader import Fields, SpecReader
from pgmcli.spec.records import EdgeSpec, InMemoryData, InMemoryOverrides, Overrides, Spec
from pgmcli.spec.yaml.loader import parse_yaml, read_spec_text, to_yaml
from pgmcli.spec.yaml.tree import Tree, YamlMap, YamlScalar, is_blank


def load_spec(path: Path, overrides: Overrides, diagnostics: Diagnostics) -> Spec:
    """Read the spec at `path`, adding errors to `diagnostics`; raise `InputError` if it has no nodes."""
    in_memory = overrides if isinstance(overrides, InMemoryOverrides) else None
    text = in_memory.text if in_memory else read_spec_text(path)
    display_name = in_memory.display_name if in_memory else str(path)
    errors = Diagnostics()
    root = original_root = parse_yaml(text, display_name, errors)
    if isinstance(root, YamlMap):
        root = apply_overrides(root, overrides, errors)
    if isinstance(root, YamlMap) and overrides.data_dir is not None:
        root = apply_simulated_levels(root, overrides.data_dir, errors)
    reader = SpecReader(path.parent, errors)
    fields = Fields(root, "a spec", SECTIONS, errors)
    trees = fields.trees
    functions = sections.read_functions(trees.get("functions"), reader, overrides.allow_python)
    nodes_tree = trees.get("nodes")
    nodes = read_nodes(nodes_tree, root, reader) if nodes_tree and root else {}
    if root is None or not nodes:
        hint = "list them under `nodes:`, indented, as in `slope: normal(0, 10)`"
        errors.raise_errors()
        location = nodes_tree.location if nodes_tree else Location(display_name)
        raise InputError("the spec has no nodes", location, hint)

    def read_section[T](key: str, read: Callable[[YamlScalar, Tree, SpecReader], T]) -> dict[str, T]:
        entries = reader.read_entries(trees.get(key), f"`{key}`")
        return {name.text: read(name, tree, reader) for name, tree in entries}

    edges: list[EdgeSpec] = []
    for chain in _get_section_items(trees.get("edges")):
        with errors.catch_errors():
            edges += sections.read_edge_chain(chain)
    data = read_section("data", sections.read_data)
    if in_memory:
        for name in data.keys() & in_memory.contents.keys():
            data[name] = InMemoryData(**vars(data[name]), content=in_memory.contents[name])
    plates = read_section("plates", sections.read_plate)
    factors = read_section("factors", sections.read_factor)
    expect_items = _get_section_items(trees.get("expect"))
    expectations = [sections.read_expectation(item, reader) for item in expect_items]
    spec = Spec(
        path=path,
        text=text if root is original_root else to_yaml(root),
        title=fields.get_value("title", parse_text) or None,
        data=data,
        plates=plates,
        nodes=nodes,
        edges=tuple(edges),
        factors={name: factor for name, factor in factors.items() if factor},
        functions=functions,
        sampler=sections.read_sampler(trees.get("sampler"), reader),
        report=sections.read_report(trees.get("report"), reader),
        expect=tuple(filter(None, expectations)),
    )
    diagnostics.entries += errors.entries
    return spec


def _get_section_items(section: Tree | None) -> list[Tree]:
    return [] if section is None or is_blank(section) else to_list(section)
