"""Save the state of slow stages, so that a restarted run can skip them.

The seed determines the whole run, so a checkpoint only saves time. Its key is a digest of the stage's initial
state, so a run that reaches a different state, as on another processor, does not load it.

An object lists the attributes that a stage modifies in `checkpointed`.
"""

import hashlib
import io
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from pgmcli import __version__
from pgmcli.runtime.deadline import Deadline

STATE_VERSION = 3  # part of each key, so that checkpoints with other attributes are not loaded
SAVE_INTERVAL_SECONDS = 2.0  # within a stage
MIN_SAVED_SECONDS = 0.3  # shorter stages are recomputed
# Maximum checkpoint bytes per second of saved work. These bound the time and disk space of saves.
PERIODIC_BYTE_RATE, FINAL_BYTE_RATE = 5e7, 2e6
ALLOWED_GLOBALS = {
    ("collections", "Counter"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, content: bytes) -> None: ...


class Stage:
    """A checkpointed computation on `owner`, keyed by `state_key`. Construction restores saved state."""

    def __init__(
        self, store: Store | None, deadline: Deadline, owner: object, state_key: Iterable[ArrayLike]
    ) -> None:
        self._store, self._deadline, self._owner = store, deadline, owner
        self._last_save_time, self._byte_count = deadline.elapsed, 0
        self.is_restored = False
        self.result: Any = None
        if store is not None:
            versions = f"{__version__} {STATE_VERSION} {np.__version__}"
            digest = hashlib.sha256(f"{versions} {type(owner).__name__}".encode())
            for array in state_key:
                digest.update(np.asarray(array).tobytes())
            self._key = digest.hexdigest()[:32]
            if (content := store.get(self._key)) is not None:
                state, self.result = _RestrictedUnpickler(io.BytesIO(content)).load()
                _restore_state(owner, state)
                self.is_restored = True

    def run_once[Result](self, compute: Callable[[], Result]) -> Result:
        """Return the saved result or call `compute`, for a stage that is saved only on completion."""
        if not self.is_restored:
            self.result = compute()
            if not self._deadline.expired:  # a result truncated by the deadline is not reproducible
                self.save()
        return self.result

    def save_if_due(self) -> None:
        if self._deadline.elapsed - self._last_save_time > SAVE_INTERVAL_SECONDS:
            self.save(PERIODIC_BYTE_RATE)

    def save(self, byte_rate: float | None = None) -> None:
        unsaved_seconds = self._deadline.elapsed - self._last_save_time
        max_bytes = unsaved_seconds * (byte_rate or FINAL_BYTE_RATE)
        if self._store is not None and unsaved_seconds >= MIN_SAVED_SECONDS and self._byte_count <= max_bytes:
            content = pickle.dumps((_get_state(self._owner), self.result), protocol=5)
            self._byte_count = len(content)
            if self._byte_count <= max_bytes:
                self._store.put(self._key, content)
                self._last_save_time = self._deadline.elapsed


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that loads only `ALLOWED_GLOBALS` and pgmcli's records, so that it runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in ALLOWED_GLOBALS:
            return super().find_class(module, name)
        candidate = vars(sys.modules[module]).get(name) if module in sys.modules else None
        is_package_class = isinstance(candidate, type) and candidate.__module__.startswith("pgmcli.")
        if is_package_class and (is_dataclass(candidate) or hasattr(candidate, "_fields")):
            return candidate
        raise pickle.UnpicklingError(f"a checkpoint cannot contain {module}.{name}")


def _is_checkpointed_list(value: Any) -> bool:
    return isinstance(value, list) and any(hasattr(item, "checkpointed") for item in value[:1])


def _get_state(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if hasattr(value, "checkpointed"):
        return [_get_state(getattr(value, name)) for name in value.checkpointed]
    return list(map(_get_state, value)) if _is_checkpointed_list(value) else value


def _restore_state(value: Any, state: Any) -> Any:
    """Restore `state` into `value`, in place for generators and checkpointed objects, which are shared."""
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif hasattr(value, "checkpointed"):
        for name, attribute_state in zip(value.checkpointed, state, strict=True):
            setattr(value, name, _restore_state(getattr(value, name), attribute_state))
    elif _is_checkpointed_list(value):
        return list(map(_restore_state, value, state, strict=False))
    else:
        return state
    return value
