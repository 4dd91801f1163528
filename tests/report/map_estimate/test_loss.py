import numpy as np
import pytest

from pgmcli.distributions.real import Cauchy, GeneralisedNormal, Huber, Laplace, Logistic, Normal, StudentT
from pgmcli.report.map_estimate.residuals import Loss

Z = np.array([-30, -2.5, -0.3, 1e-3, 1, 7])
WEIGHT_CASES = [
    (Normal, {}, np.ones(6), 1),
    (StudentT, {"nu": 4}, 1 / (1 + Z**2 / 4), 1),
    (Cauchy, {}, 1 / (1 + Z**2), 1),
    (Huber, {"k": 1.345}, np.minimum(1, 1.345 / abs(Z)), 1),
    (Logistic, {}, 2 * np.tanh(Z / 2) / Z, 1),
    (Laplace, {}, 1 / abs(Z), np.inf),
    (GeneralisedNormal, {"p": 1.5}, 1.5 / np.sqrt(abs(Z)), np.inf),
    (GeneralisedNormal, {"p": 2}, np.ones(6), 1),
    (GeneralisedNormal, {"p": 3}, 3 * abs(Z), 0),
]


@pytest.mark.parametrize(("family", "shapes", "expected_weights", "weight_at_zero"), WEIGHT_CASES)
def test_loss_weights_match_closed_forms(family, shapes, expected_weights, weight_at_zero):
    assert Loss.list_shape_names(family) == list(shapes)
    loss = Loss(family, {name: np.array([float(value)]) for name, value in shapes.items()})
    np.testing.assert_allclose(loss.compute_weight(Z), expected_weights, rtol=1e-8)
    np.testing.assert_array_equal(loss.compute_weight(np.array([0, np.nan])), [weight_at_zero, np.nan])
    numerical_derivative = (loss.compute_rho(Z + 1e-6) - loss.compute_rho(Z - 1e-6)) / 2e-6
    np.testing.assert_allclose(numerical_derivative, loss.compute_psi(Z), rtol=1e-5)


def test_loss_accepts_per_row_shape_parameter():
    nu = np.arange(1.0, 7)
    np.testing.assert_allclose(Loss(StudentT, {"nu": nu}).compute_weight(Z), 1 / (1 + Z**2 / nu))
