"""Applies command-line overrides and simulated levels to a spec's tree, before it is validated."""

import posixpath
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from pgmcli.errors import Diagnostics, Location, format_names, suggest_name
from pgmcli.spec.nodes import DEFINITION_KEYS
from pgmcli.spec.records import Overrides
from pgmcli.spec.yaml.loader import parse_yaml, read_spec_text
from pgmcli.spec.yaml.tree import Tree, YamlMap, YamlScalar, is_blank, make_empty_mapping, make_option_scalar

LEVELS_FILE = "simulated_levels.json"


def apply_overrides(root: YamlMap, overrides: Overrides, diagnostics: Diagnostics) -> YamlMap:
    """Return a copy of `root` with `overrides` applied, or `root` itself if there are none."""
    new_sections: dict[str, Tree] = {}
    data = _get_section(root, "data")
    files: dict[str, Tree] = {}
    if overrides.data_dir is not None:
        _check_base_names(data, overrides.data, diagnostics)
        files = {name: _relocate_files(entry, overrides.data_dir) for name, (_, entry) in data.pairs.items()}
    for name, path in overrides.data.items():
        if entry := _find_entry(data, name, "data", "a table or array", diagnostics):
            file = make_option_scalar("data", str(path))
            entry = files.get(name, entry)
            files[name] = (
                _update_mapping(entry, {"file": file}, "values") if isinstance(entry, YamlMap) else file
            )
    if files:
        new_sections["data"] = _update_mapping(data, files)

    nodes = _get_section(root, "nodes")
    definitions: dict[str, Tree] = {}
    for name, text in overrides.nodes.items():
        if entry := _find_entry(nodes, name, "set", "a node", diagnostics):
            node_mapping = entry if isinstance(entry, YamlMap) else make_empty_mapping(entry)
            changes = {"set": make_option_scalar("set", text)}
            definitions[name] = _update_mapping(node_mapping, changes, *DEFINITION_KEYS, "given")
    if definitions:
        new_sections["nodes"] = _update_mapping(nodes, definitions)

    sampler = root.get("sampler")
    if overrides.sampler and (sampler is None or is_blank(sampler) or isinstance(sampler, YamlMap)):
        settings = {key: make_option_scalar(key, str(value)) for key, value in overrides.sampler.items()}
        new_sections["sampler"] = _update_mapping(_get_section(root, "sampler"), settings)
    return _update_mapping(root, new_sections) if new_sections else root


def _get_section(root: YamlMap, key: str) -> YamlMap:
    section = root.get(key)
    return section if isinstance(section, YamlMap) else make_empty_mapping(root)


def _find_entry(section: YamlMap, name: str, option: str, kind: str, diagnostics: Diagnostics) -> Tree | None:
    if name not in section.pairs:
        hint = suggest_name(name, section.pairs) or f"the spec has {format_names(section.pairs) or 'none'}"
        message = f"`{name}` is not {kind} of {section.location.file}"
        diagnostics.add_error(message, Location.from_option(option), hint)
    return section.get(name)


def _update_mapping(mapping: YamlMap, changes: Mapping[str, Tree], *removed_keys: str) -> YamlMap:
    """Return a copy of `mapping` with `changes`, since a YAML alias may share the original."""
    pairs = {name: pair for name, pair in mapping.pairs.items() if name not in removed_keys}
    for name, value in changes.items():
        key = pairs[name][0] if name in pairs else YamlScalar(replace(value.source, lines=[name]), 0, 0, name)
        pairs[name] = key, value
    return replace(mapping, pairs=pairs)


def _check_base_names(data: YamlMap, overridden_names: Collection[str], diagnostics: Diagnostics) -> None:
    """Report distinct files in `data` that `--data-dir` would resolve to the same path."""
    first_by_base_name: dict[str, tuple[str, str]] = {}
    for name, (_, entry) in data.pairs.items():
        file, mask = (entry.get("file"), entry.get("mask")) if isinstance(entry, YamlMap) else (entry, None)
        for scalar in (mask,) if name in overridden_names else (file, mask):
            if not isinstance(scalar, YamlScalar) or is_blank(scalar):
                continue
            path = posixpath.normpath(scalar.text.replace("\\", "/"))
            base_name = posixpath.basename(path)
            first_name, first_path = first_by_base_name.setdefault(base_name, (name, path))
            if path != first_path:
                replaceable_name = first_name if scalar is mask else name  # `--data` does not replace a mask
                message = f"--data-dir resolves both `{first_path}` and `{path}` to the same file"
                hint = f"rename one of the files, or pass `--data {replaceable_name}=FILE`"
                diagnostics.add_error(f"{message}, `{base_name}`", scalar.location, hint)


def _relocate_files(entry: Tree, directory: Path) -> Tree:
    """Return the data `entry` with its file paths resolved by base name in `directory`."""
    if isinstance(entry, YamlMap):
        files = {key: file for key in ("file", "mask") if isinstance(file := entry.get(key), YamlScalar)}
        return _update_mapping(entry, {key: _relocate_files(file, directory) for key, file in files.items()})
    if isinstance(entry, YamlScalar) and not is_blank(entry):
        base_name = PureWindowsPath(entry.text).name  # splits at `/` and `\`
        return make_option_scalar("data_dir", str(directory / base_name))
    return entry


def apply_simulated_levels(root: YamlMap, data_directory: Path, diagnostics: Diagnostics) -> YamlMap:
    """Replace each plate's `levels` with the labels that `simulate` saved in `LEVELS_FILE`.

    A plate thus retains the labels that were not drawn.
    """
    path, plates = data_directory / LEVELS_FILE, root.get("plates")
    if not isinstance(plates, YamlMap) or not path.is_file():
        return root
    saved_levels = parse_yaml(read_spec_text(path), str(path), diagnostics)
    if not isinstance(saved_levels, YamlMap):
        diagnostics.add_error(f"`{LEVELS_FILE}` must map plate names to lists of labels", Location(str(path)))
        return root
    changes: dict[str, Tree] = {}
    for name, (_, entry) in plates.pairs.items():
        if isinstance(entry, YamlMap) and "levels" in entry.pairs and (labels := saved_levels.get(name)):
            changes[name] = labels
    return _update_mapping(root, {"plates": _update_mapping(plates, changes)})
