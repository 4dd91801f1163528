"""Records the invocation that wrote a directory, so that a different one does not overwrite it by default."""

import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pgmcli.results.directory import INVOCATION_FILE, read_run_json
from pgmcli.spec.records import Overrides

type Invocation = dict[str, Any]


def resolve_output_directory(
    out: Path | None,
    default_directory: Path,
    command: str,
    spec: Path | None,
    overrides: Overrides,
    options: Mapping[str, Any] | None = None,
    files: Sequence[Path] = (),
    hashes: Mapping[str, Any] | None = None,
) -> tuple[Path, Invocation]:
    """Return the output directory, and the invocation to record in it.

    Without `out`, it is `default_directory`, with a numeric suffix if a different invocation has used that.
    `options` are the command-specific options, as paths or JSON values. `files` are the FILE arguments of a
    batch. `hashes` is the entry that a run will write to run.json.
    """
    parent = (out or default_directory).parent

    def serialise_path(path: Path) -> str:
        """Return a form of `path` that remains valid if the project moves or a symlink is retargeted."""
        if not path.is_absolute():
            return os.path.relpath(path, parent)
        path = path.parent.resolve() / path.name
        return os.path.relpath(path, parent) if path.is_relative_to(Path.cwd()) else str(path)

    arguments: dict[str, Any] = {"command": command, "spec": spec, "data": overrides.data}
    arguments |= {"data_dir": overrides.data_dir, "set": overrides.nodes, "files": list(files)}
    arguments.update(options or {})
    explicit_arguments = {name: value for name, value in arguments.items() if value}
    invocation: Invocation = json.loads(json.dumps(explicit_arguments, default=serialise_path))
    if out:
        return out, invocation
    regex = re.compile(re.escape(default_directory.name) + r"(-\d+)?")
    stored = {path: _read_invocation(path) for path in sorted(parent.glob("*")) if regex.fullmatch(path.name)}
    reusable_paths = [path for path, old in stored.items() if old and _is_rerun(old, invocation, parent)]
    input_files = files or list(overrides.data.values())
    if not reusable_paths and _has_same_inputs(default_directory, invocation, hashes, input_files):
        return default_directory, invocation
    suffixed_paths = (Path(f"{default_directory}-{suffix}") for suffix in itertools.count(2))
    candidates = itertools.chain([default_directory], suffixed_paths)
    unused_paths = (path for path in candidates if stored.get(path) is None)
    directory = next(itertools.chain(reusable_paths, unused_paths))
    if directory != default_directory:
        message = "note: writing to %s, because %s was written by a different invocation"
        logging.getLogger(__name__).warning(message, directory, default_directory)
    return directory, invocation


def _has_same_inputs(
    directory: Path, invocation: Invocation, hashes: Mapping[str, Any] | None, input_files: Sequence[Path]
) -> bool:
    """Compare inputs by content, for results whose inputs moved or that record no `invocation`."""
    run_json = read_run_json(directory)
    if run_json is None or run_json.get("command", "run") != invocation["command"]:
        return False
    stored_hashes = run_json.get("hashes", {})
    if "invocation" in run_json:
        return stored_hashes == hashes
    if hashes:  # the spec's hash covers the data paths and `--set`; allow an edit to the spec or to the data
        is_spec_edit = stored_hashes.get("data") == hashes["data"] and "set" not in invocation
        return stored_hashes.get("spec") == hashes["spec"] or is_spec_edit
    digests = set(stored_hashes.get("new", {}).values())
    for fit in run_json.get("fits", ()):
        fit_json = read_run_json(directory / fit["folder"]) or {}
        digests.update(fit_json.get("hashes", {}).get("data", {}).values())
    input_digests = (hashlib.sha256(file.read_bytes()).hexdigest() for file in input_files if file.is_file())
    return not input_files or not digests.isdisjoint(input_digests)


def _read_invocation(directory: Path) -> Invocation | None:
    """Return the invocation in `directory`: None if it has no results, empty if they record none."""
    try:
        run_json, path = read_run_json(directory), directory / INVOCATION_FILE
        content = run_json.get("invocation") if run_json else json.loads(path.read_bytes())
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError, ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def _is_rerun(previous: Invocation, current: Invocation, parent: Path) -> bool:
    """Compare invocations, ignoring added and deleted batch files, which usually come from a glob."""
    previous_files, current_files = set(previous.get("files", ())), set(current.get("files", ()))
    if previous | {"files": None} != current | {"files": None}:
        return False
    overlaps = not previous_files or bool(previous_files & current_files)
    return overlaps and not any((parent / file).exists() for file in previous_files - current_files)
