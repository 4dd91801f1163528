"""Provide small NumPy target distributions with known properties."""

import ctypes
from functools import cached_property

import numpy as np
import pytest

from pgmcli.diagnostics import mcmc
from pgmcli.infer import methods
from pgmcli.infer.chains import Chains
from pgmcli.runtime.budget import Budget
from pgmcli.runtime.deadline import Deadline
from pgmcli.runtime.threads import open_thread_mapper
from pgmcli.target.protocols import PrimaryParameter


class ToyKernel:
    """Expose the gradient of `target` through the C entry point of a kernel."""

    table = np.zeros(1)

    def __init__(self, target):
        self.target, self.cost_ns, dimension = target, target.cost, len(target.coordinate_names)

        @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
        def evaluate_points(table_address, input_address, output_address, workspace_address, point_count):
            view_as_array(output_address, point_count, dimension + 1)[:] = self(
                view_as_array(input_address, point_count, dimension)
            )

        self.entry, self.address = evaluate_points, ctypes.cast(evaluate_points, ctypes.c_void_p).value

    def __call__(self, points):
        return np.column_stack(self.target.compute_gradient(points))

    def get_workspace(self):
        return 0

    def raise_pending_error(self):
        pass


def view_as_array(address, row_count, column_count):
    return np.ndarray(
        (row_count, column_count), buffer=(ctypes.c_double * (row_count * column_count)).from_address(address)
    )


class ToyTarget:
    """A target whose `log_density` takes one array per coordinate, with complex-step gradients."""

    cost = 100.0
    lanes = 1

    def __init__(
        self, log_density, prior_mean, prior_scale, *, flat=False, bounded_mask=None, coordinate_names=None
    ):
        self.log_density_function = log_density
        self.prior_mean, self.prior_scale = np.array(prior_mean, float), np.array(prior_scale, float)
        dimension = len(self.prior_mean)
        self.coordinate_names = coordinate_names or [f"x{index}" for index in range(dimension)]
        self.improper_mask = [flat] * dimension
        self.has_foreign_call = False
        self.bounded_mask = bounded_mask or [False] * dimension
        self.primary_parameters = [PrimaryParameter(name) for name in self.coordinate_names]
        self.evaluation_count = 0

    def log_density(self, points):
        self.evaluation_count += len(points)
        with np.errstate(all="ignore"):
            log_densities = self.log_density_function(*points.T) + np.zeros(len(points))
        return np.where(np.isnan(log_densities), -np.inf, log_densities)

    def compute_gradient(self, points):
        with np.errstate(all="ignore"):
            steps = 1e-100j * np.eye(points.shape[1])
            partials = [np.imag(self.log_density_function(*(points + step).T)) * 1e100 for step in steps]
        return self.log_density(points), np.column_stack(partials)

    def draw_prior(self, count, rng):
        draws = rng.standard_normal((count, len(self.prior_mean)))
        if self.improper_mask[0]:
            draws *= 10 ** rng.uniform(-3, 6, draws.shape)
        return self.prior_mean + self.prior_scale * draws

    def get_subsampled_density(self):
        return self

    def draw_primary_values(self, points, rng):
        return points

    @cached_property
    def kernel(self):
        return ToyKernel(self)

    def get_lane_kernel(self):
        return self.kernel

    def recentre(self, points):
        return None


class AnalyticGradientTarget(ToyTarget):
    """A target whose `value_and_gradient` maps points to log densities and gradients, for speed."""

    def __init__(self, value_and_gradient, dimension, prior_scale=1, **options):
        super().__init__(
            lambda *x: value_and_gradient(np.array(x).T)[0],
            [0] * dimension,
            [prior_scale] * dimension,
            **options,
        )
        self.value_and_gradient = value_and_gradient

    def compute_gradient(self, points):
        self.evaluation_count += len(points)
        with np.errstate(all="ignore"):
            return self.value_and_gradient(points)


def build_quadratic_target(precision, **options):
    return AnalyticGradientTarget(
        lambda x: (-0.5 * (x @ precision * x).sum(axis=1), -x @ precision), len(precision), **options
    )


def build_log_gamma_target(dimension):
    """Return a target in which each coordinate is the logarithm of a gamma variate of shape 2."""
    return AnalyticGradientTarget(lambda x: ((2 * x - np.exp(x)).sum(axis=1), 2 - np.exp(x)), dimension)


def assert_mean_close(draws, expected):
    standard_error = mcmc.compute_diagnostics(draws[None].astype(float)).mcse_mean[0]
    assert draws.mean() == pytest.approx(expected, abs=4.5 * standard_error)


def assert_quantiles_match(draws, distribution):
    for probability in (0.05, 0.3, 0.5, 0.7, 0.95):
        assert_mean_close(draws < distribution.ppf(probability), probability)


def normal_log_pdf(x, mean, sd):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd)


def log_sum_exp(*terms):
    max_term = np.max(np.real(terms), axis=0)
    return max_term + np.log(sum(np.exp(term - max_term) for term in terms))


def build_gaussian_target(mean, scale_factor):
    whitening_matrix = np.linalg.inv(scale_factor)

    def log_density(*x):
        return -0.5 * (((np.array(x).T - mean) @ whitening_matrix.T) ** 2).sum(axis=1)

    return ToyTarget(log_density, mean, 10 * np.linalg.norm(scale_factor, axis=1))


def build_bimodal_target():
    """Return a target with 70% of its mass at -10, and a mode of higher density at 10."""
    return ToyTarget(
        lambda x: log_sum_exp(
            np.log(0.7) + normal_log_pdf(x, -10, 1), np.log(0.3) + normal_log_pdf(x, 10, 0.05)
        ),
        [0],
        [12],
    )


def build_banana_target():
    return ToyTarget(lambda a, b: normal_log_pdf(a, 0, 1) + normal_log_pdf(b, a**2, 0.1), [0, 0], [1.5, 6])


def build_funnel_target(dimension):
    def log_density(v, *x):
        return normal_log_pdf(v, 0, 3) + sum(normal_log_pdf(x_i, 0, np.exp(v / 2)) for x_i in x)

    return ToyTarget(log_density, [0] * (dimension + 1), [3] * (dimension + 1))


def select_method(target, method):
    return methods.select_method(methods.MethodRequest(method, lambda: target))


def sample_target(target, method, jobs=1, ess=1000, seed=0, max_time=600):
    with np.errstate(all="ignore"), open_thread_mapper(jobs) as mapper:
        budget = Budget([ess], Deadline(max_time), mapper=mapper)
        return methods.run_method(
            select_method(target, method)[0], target, budget, np.random.default_rng(seed)
        )


def run_check(check, target, points, ess=1000, **evidence):
    chains = Chains(target, "nuts", points, points, 0, None, **evidence)
    return list(check(chains, Budget([ess], Deadline(np.inf)), np.random.default_rng(0)))
