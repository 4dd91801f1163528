import math

import numpy as np
import pytest

from pgmcli.optimise.newton import NewtonSolver, NewtonStep
from pgmcli.runtime.deadline import Deadline


class LogCoshSolver(NewtonSolver):
    """Maximises -log(cosh(x)), for which undamped Newton steps diverge from |x| > 1.09."""

    max_iterations = 30

    def __init__(self, start, sign=1):
        self.point, self.value, self.sign = np.array([start]), -math.log(math.cosh(start)), sign

    def evaluate(self, points):
        return math.log(2) - np.logaddexp(points[:, 0], -points[:, 0])

    def solve_step(self):
        (x,) = self.point
        return NewtonStep(np.array([-self.sign * math.sinh(x) * math.cosh(x)]), abs(math.sinh(x)))


def test_line_search_converges_where_full_steps_diverge():
    solver = LogCoshSolver(3.0)
    assert solver.maximise(Deadline(math.inf))
    assert solver.point == pytest.approx([0], abs=1e-7)


def test_rejected_step_is_not_reported_as_stationary():
    solver = LogCoshSolver(3.0, sign=-1)
    assert not solver.maximise(Deadline(math.inf))
    assert solver.point[0] == 3


def test_expired_deadline_stops_before_convergence():
    assert not LogCoshSolver(3.0).maximise(Deadline(0))
