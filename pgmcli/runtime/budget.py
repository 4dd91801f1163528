"""Define the ESS targets of a run and the resources that it may use."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pgmcli.runtime.checkpoints import Stage, Store
from pgmcli.runtime.deadline import Deadline
from pgmcli.runtime.threads import Mapper

Progress = Callable[[str, float | None], None]  # takes the stage name and the completed fraction


def ignore_progress(stage: str, fraction: float | None) -> None:
    pass


@dataclass(frozen=True)
class Budget:
    ess_targets: Sequence[float]  # increasing; each after the first extends a finished run
    deadline: Deadline
    progress: Progress = ignore_progress
    mapper: Mapper = map
    store: Store | None = None
    checkpoint_prefix: str = ""  # distinguishes this run's checkpoints from others in `store`
    chains_only: bool = False  # skip log Z, the joint mode and the secondary nodes

    @property
    def ess(self) -> float:
        """The effective sample size for which samplers are sized and tuned."""
        return self.ess_targets[0]

    def open_stage(self, owner: object, state_key: Iterable[ArrayLike]) -> Stage:
        prefix = np.frombuffer(self.checkpoint_prefix.encode(), np.uint8)
        return Stage(self.store, self.deadline, owner, [prefix, *state_key])
