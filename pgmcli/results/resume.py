"""Stores the checkpoints of a run in its results directory, and restores them for `--resume`."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from pgmcli.errors import InputError, Location
from pgmcli.model import ModelIR
from pgmcli.results.directory import DONE_FILE, ResultsDirectory, read_run_json
from pgmcli.results.identity import RunIdentity, compute_identity, read_identity
from pgmcli.results.invocation import Invocation
from pgmcli.spec.records import list_data_files

CHECKPOINT_DIRECTORY = ".pgm-checkpoints"
IDENTITY_KEY = "identity"
DIGEST_BYTES = 32


class RunDirectory(ResultsDirectory):
    """A results directory that stores checkpoints. Writes are atomic; corrupt checkpoints are ignored."""

    def __init__(
        self,
        path: Path,
        file_names: Iterable[str],
        model: ModelIR,
        resume: bool,
        invocation: Invocation | None = None,
    ) -> None:
        super().__init__(path, file_names, "run", list_data_files(model.spec), invocation)
        self.identity, self._resume = compute_identity(model), resume
        self._can_lower_ess = model.spec.sampler.ess_overridden  # omitting --ess never lowers the target
        self._checkpoint_directory = path / CHECKPOINT_DIRECTORY
        self._used_keys: set[str] = set()
        self.previous_draw_count = 0  # per chain, in the finished run that is being extended
        self.is_resumed = False  # whether any checkpoint was loaded

    def __exit__(self, exc_type: object = None, *exc_details: object) -> None:
        """Delete stale checkpoints, retaining those that a finished run used so that it can be extended."""
        try:
            saved_keys = {file.name for file in self._checkpoint_directory.iterdir()} - {IDENTITY_KEY}
            is_finished = exc_type is None and (self.path / DONE_FILE).exists()
            stale_keys = saved_keys - self._used_keys if is_finished else set()
            for name in stale_keys:
                (self._checkpoint_directory / name).unlink()
            if saved_keys == stale_keys and exc_type in (None, InputError):
                shutil.rmtree(self._checkpoint_directory)
        finally:
            super().__exit__()

    def get(self, key: str) -> bytes | None:
        if (content := self._read_checkpoint(key)) is not None:
            self._used_keys.add(key)
            self.is_resumed = True
        return content

    def put(self, key: str, content: bytes) -> None:
        self._write_checkpoint(key, content)
        self._used_keys.add(key)

    def _begin_run(self) -> None:
        if self._resume:
            self.identity = self._resolve_resumed_identity()
        super()._begin_run()
        if not self._resume:
            shutil.rmtree(self._checkpoint_directory, ignore_errors=True)
        self._checkpoint_directory.mkdir(exist_ok=True)
        self._write_checkpoint(IDENTITY_KEY, json.dumps(asdict(self.identity)).encode())

    def _resolve_resumed_identity(self) -> RunIdentity:
        """Return the identity that continues the last run started in this directory, if there is one."""
        current, completed = self.identity, read_identity(self.path)
        stored_json = self._read_checkpoint(IDENTITY_KEY)
        previous = RunIdentity(**json.loads(stored_json)) if stored_json else completed
        if previous is None:
            return current
        if change := previous.describe_change(current):
            message = f"cannot resume the run in `{self.path}`: {change}"
            hint = "use the same files and options as before, or omit {option} to restart"
            raise InputError(message, Location(str(self.path)), hint, "resume")
        (requested_ess,), ess_targets = current.goals, tuple(previous.goals)
        run_json = read_run_json(self.path) or {}
        if completed and not completed.describe_change(current) and run_json["status"] != "failed":
            self.previous_draw_count = run_json["draws"]
        is_target_reached = self.previous_draw_count and completed and completed.goals == ess_targets
        if requested_ess > ess_targets[-1] or (self._can_lower_ess and not is_target_reached):
            ess_targets = (*(ess for ess in ess_targets if ess < requested_ess), requested_ess)
        return replace(current, goals=ess_targets)

    def _read_checkpoint(self, key: str) -> bytes | None:
        try:
            file_bytes = (self._checkpoint_directory / key).read_bytes()
        except FileNotFoundError:
            return None
        content = file_bytes[DIGEST_BYTES:]
        return content if hashlib.sha256(content).digest() == file_bytes[:DIGEST_BYTES] else None

    def _write_checkpoint(self, key: str, content: bytes) -> None:
        with (temp_path := self.staging_path / "checkpoint").open("wb") as file:
            file.write(hashlib.sha256(content).digest())
            file.write(content)
        temp_path.replace(self._checkpoint_directory / key)
