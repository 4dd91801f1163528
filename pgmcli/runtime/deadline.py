"""Track a run's timeout, which can end the run but never affects its draws."""

from time import perf_counter


class Deadline:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._start_time = perf_counter()

    @property
    def elapsed(self) -> float:
        return perf_counter() - self._start_time

    @property
    def remaining(self) -> float:
        return self.timeout - self.elapsed

    @property
    def expired(self) -> bool:
        return self.remaining <= 0
