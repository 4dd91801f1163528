from types import SimpleNamespace

import numpy as np
import pytest

from pgmcli.infer.approximate.gaussian import fit_laplace
from pgmcli.optimise.multistart.modes import Mode


def fit_penalised_normal(l1_weight, start):
    """Fit the density of normal(1, 1) times exp(-l1_weight * |x|), starting from `start`."""

    def log_density(points):
        return -((points[:, 0] - 1) ** 2) / 2 - l1_weight * abs(points[:, 0])

    def compute_gradient(points):
        return log_density(points), 1 - points - l1_weight * np.sign(points)

    density = SimpleNamespace(log_density=log_density, compute_gradient=compute_gradient)
    point = np.array([start])
    return fit_laplace(density, Mode(point, log_density(point[None])[0], point, np.full((1, 1), 0.3)))


def test_laplace_fit_is_exact_at_smooth_mode():
    gaussian = fit_penalised_normal(0.25, start=3.0)
    assert (gaussian.mean[0], abs(gaussian.scale_factor[0, 0])) == pytest.approx((0.75, 1))


@pytest.mark.parametrize("l1_weight", [1.5, 4, 50])
@pytest.mark.parametrize("start", [0.0, 1e-4, -0.01])
def test_laplace_fit_rejects_mode_at_breakpoint(l1_weight, start):
    assert fit_penalised_normal(l1_weight, start) is None
