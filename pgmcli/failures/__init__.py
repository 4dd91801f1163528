"""The record of a failed check. `formatting` turns it into text, for the command line or for Python."""

import math
from dataclasses import dataclass, field
from typing import Any

MAX_STORED_PARAMETERS = 100  # a large field can fail in every element


@dataclass(frozen=True)
class Failure:
    """A reason not to trust a result (exit status 3)."""

    code: str  # selects the message template
    parameters: tuple[str, ...] = ()  # the nodes or elements concerned, worst first
    value: float = field(default=math.nan, compare=False)  # the measured statistic; NaN never compares equal
    threshold: float = field(default=math.nan, compare=False)
    detail: str = ""  # text from the spec or the data, such as an expression or a label
    length_ratio: float = math.inf  # how many times as long a run should pass; infinite if none would

    def to_json(self) -> dict[str, Any]:
        value, threshold = (float(x) if math.isfinite(x) else None for x in (self.value, self.threshold))
        parameters = list(self.parameters[:MAX_STORED_PARAMETERS])
        return {"code": self.code, "parameters": parameters, "value": value, "threshold": threshold}
