"""Fingerprints the inputs that determine a run's draws, so that a later command can detect changes."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pgmcli.errors import Diagnostics, InputError, format_names
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import toposort
from pgmcli.expr.ops.external import ExternalCall
from pgmcli.frontend.user_functions import compute_code_digest
from pgmcli.model import ModelIR
from pgmcli.results.directory import DONE_FILE, SPEC_YAML, read_run_json
from pgmcli.rewrite.reparameterise.unobserved import gather_unobserved
from pgmcli.rewrite.step import JointDraws
from pgmcli.spec.reader import SpecReader
from pgmcli.spec.records import SamplerSpec
from pgmcli.spec.sections import read_sampler
from pgmcli.spec.yaml.loader import parse_yaml
from pgmcli.spec.yaml.tree import Tree, YamlList, YamlMap

PROBE_POINT_COUNT = 4


@dataclass(frozen=True)
class RunIdentity:
    spec: str  # the spec text, with overrides applied
    data: Mapping[str, str]  # SHA-256, by the name of the table or array
    functions: Mapping[str, str]
    goals: tuple[float, ...]  # the `ess` of the first run, and of each `--resume` that raised it

    def compute_hashes(self) -> dict[str, Any]:
        """Return the `hashes` entry of run.json."""
        return {"spec": hash_spec(self.spec), "data": dict(self.data), "functions": dict(self.functions)}

    def describe_change(self, other: RunIdentity) -> str | None:
        """Describe how `other` differs, ignoring comments, layout, file names, `ess` and `max_time`."""
        if self.spec != other.spec:
            old_sections, new_sections = _normalise_spec(self.spec), _normalise_spec(other.spec)
            if keys := _find_changed_keys(old_sections, new_sections):
                return f"the spec has changed, in {format_names(keys)}"
        if names := _find_changed_keys(self.data, other.data):
            return f"the data of {format_names(names)} have changed"
        if names := _find_changed_keys(self.functions, other.functions):
            return f"the code or the results of {format_names(names)} have changed"
        return None


def hash_spec(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def get_data_hashes(model: ModelIR) -> dict[str, str]:
    scope = model.scope
    hashes = {name: plate.table.sha256 for name, plate in scope.tables.items() if plate and plate.table}
    for name, array in scope.arrays.items():
        if array:
            hashes[name] = array.array_file.sha256
            if array.array_file.mask:
                hashes[f"{name}.mask"] = array.array_file.mask.sha256
    return hashes


def compute_identity(model: ModelIR) -> RunIdentity:
    spec = model.spec
    output_hash = hash_function_outputs(model) if spec.functions else ""
    functions = {name: f"{compute_code_digest(f.path)} {output_hash}" for name, f in spec.functions.items()}
    return RunIdentity(spec.text, get_data_hashes(model), functions, (spec.sampler.ess,))


def read_identity(directory: Path) -> RunIdentity | None:
    """Return the identity of the results in `directory`, or None if `pgm run` wrote none there."""
    run_json = read_run_json(directory)
    if run_json is None or "headline" not in run_json:
        return None
    try:
        text = (directory / SPEC_YAML).read_bytes().decode()
        ess_targets = run_json.get("ess") or [_parse_sampler(text).ess]
    except FileNotFoundError, ValueError, InputError:
        return None
    hashes = run_json["hashes"]
    return RunIdentity(text, hashes["data"], hashes.get("functions", {}), tuple(ess_targets))


def is_up_to_date(directory: Path, model: ModelIR, required_files: Iterable[str] = ()) -> bool:
    """Return whether `directory` has complete results for `model`, including `required_files`."""
    stored, current = read_identity(directory), compute_identity(model)
    if stored is None or stored.describe_change(current) or stored.goals[-1] < current.goals[-1]:
        return False
    names = set((read_run_json(directory) or {})["files"])
    return {DONE_FILE, *required_files} <= names and all((directory / name).is_file() for name in names)


def _find_changed_keys(old_entries: Mapping[str, Any], new_entries: Mapping[str, Any]) -> list[str]:
    return [key for key in {**old_entries, **new_entries} if old_entries.get(key) != new_entries.get(key)]


def _parse_root(text: str) -> YamlMap:
    root = parse_yaml(text, SPEC_YAML, Diagnostics())
    if not isinstance(root, YamlMap):
        raise InputError()
    return root


def _parse_sampler(text: str) -> SamplerSpec:
    return read_sampler(_parse_root(text).get("sampler"), SpecReader(Path(), Diagnostics()))


def _normalise_spec(text: str) -> dict[str, Any]:
    root, sampler = _parse_root(text), _parse_sampler(text)
    sections = {key: _to_nested_lists(value) for key, (_, value) in root.pairs.items() if key != "sampler"}
    if isinstance(data := root.get("data"), YamlMap):
        sections["data"] = [(name, _strip_file_keys(entry)) for name, (_, entry) in data.pairs.items()]
    return sections | {"seed": sampler.seed, "method": sampler.method}


def _strip_file_keys(entry: Tree) -> list[Any]:
    pairs = _to_nested_lists(entry) if isinstance(entry, YamlMap) else []
    return [pair for pair in pairs if pair[0] not in ("file", "mask")]


def _to_nested_lists(tree: Tree) -> Any:
    """Convert `tree` to lists. Key order determines each node's random numbers and checkpoint index."""
    if isinstance(tree, YamlMap):
        return [(key, _to_nested_lists(value)) for key, (_, value) in tree.pairs.items()]
    return list(map(_to_nested_lists, tree.items)) if isinstance(tree, YamlList) else tree.text


def hash_function_outputs(model: ModelIR) -> str:
    """Hash the outputs of the user functions at prior draws, in float32 so that processors agree.

    This detects a change in a file that a function reads, which leaves its code unchanged.
    """
    roots = [node.expr for node in model.nodes.values() if node.kind == "deterministic"]
    roots += [argument for node in model.random_nodes for argument in node.dist.get_arguments()]
    roots += [node.observation.values for node in model.random_nodes if node.observation]
    roots += [term.log_weight for term in model.extra_terms]
    calls = [node for node in toposort(roots) if isinstance(node.op, ExternalCall) and not node.carries]
    digest, draws = hashlib.sha256(), JointDraws({}, PROBE_POINT_COUNT, np.random.default_rng(0))
    with np.errstate(all="ignore"), suppress(InputError):  # the run reports a function that fails
        for node in model.latent_nodes:
            assert node.variable is not None
            if node.variable not in draws.values:
                draws.values[node.variable] = gather_unobserved(node).draw_values(draws)
        for result in evaluate(calls, draws.values):
            digest.update(np.nan_to_num(result.astype(np.float32)).tobytes())
    return digest.hexdigest()
