"""Test that partial centring preserves the posterior for arbitrary pseudo-observations."""

import numpy as np
import pytest

from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import get_shape
from pgmcli.expr.ops.arithmetic import add_all
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.rewrite import make_plan
from pgmcli.rewrite.reparameterise.centring import PseudoObservation
from pgmcli.target.centring import recentre_plan
from pgmcli.target.compiled import CompiledDensity
from pgmcli.target.evaluator import pack_values, unpack_values

SPEC_PREFIX = "data: {t: t.csv}\nplates: {k: 2}\nnodes:\n  m: normal(0, 1)\n  s: lognormal(0, 0.3)\n"
GP_PRIOR = "mvnormal(s + x, s^2 * matern32(x, 2 * s), over=t)"
LATENT_NODES = {
    "process": f"{{plate: t, dist: '{GP_PRIOR}'}}",
    "processes": f"{{plate: [t, k], dist: '{GP_PRIOR}'}}",
    "pairs": "{plate: [t, k], dist: 'mvnormal(x, s * matern32(index(k), s), over=k)'}",
    "independent": "{plate: t, dist: 'normal(x, s)'}",
    "chain": "{plate: t, first: 'normal(1, 2)', dist: 'normal(x + 0.5 * s * shift(f, t), s)'}",
    "chains": "{plate: [t, k], dist: 'student_t(4, shift(f, t, fill=s), s)'}",
    "interleaved": "{plate: t, first: 'normal(1, s)', dist: 'normal(shift(f, t, within=g), s)'}",
}


def build_test_plan(build_test_model, node, row_count, likelihood):
    csv_text = "x,y,g\n" + "".join(f"{row / 2},{np.sin(row)},{'aab'[row % 3]}\n" for row in range(row_count))
    spec = f"{SPEC_PREFIX}  f: {node}\n  y: {{dist: '{likelihood}', observed: y}}"
    return make_plan(build_test_model(spec, t=csv_text))


def evaluate_nodes(plan, points):
    free_values = unpack_values(points, plan.free_variables)
    return {
        parameter.variable: evaluate([parameter.value], free_values)[0] for parameter in plan.sampled_nodes
    }


@pytest.mark.parametrize("row_count", [3, 9, 26])
@pytest.mark.parametrize("case_name", LATENT_NODES)
def test_arbitrary_pseudo_observations_preserve_density(build_model, case_name, row_count):
    rng, node = np.random.default_rng(0), LATENT_NODES[case_name]
    plan = build_test_plan(
        build_model, node, row_count, f"cauchy(m + {'sum(f, k)' if '[t, k]' in node else 'f'}, 1)"
    )
    (latent,) = plan.pseudo_observations
    precision, estimate, rate = rng.normal(size=(3, *get_shape(latent.axes)))
    plan = plan.with_pseudo_observations(
        {
            latent: PseudoObservation(
                np.maximum(20 * precision, 0), estimate, ((plan.sampled_nodes[0].variable, rate),)
            )
        }
    )
    point, steps = rng.normal(scale=0.5, size=(1, plan.dimension_count)), 1e-5 * np.eye(plan.dimension_count)

    values = evaluate_nodes(plan, point)
    inverse_values = {
        parameter.free_variable: evaluate([parameter.inverse], values)[0] for parameter in plan.sampled_nodes
    }
    np.testing.assert_allclose(pack_values(plan.free_variables, inverse_values, 1), point, atol=1e-9)

    def compute_central_differences(function):
        return (function(point + steps) - function(point - steps)) / 2e-5

    jacobian = compute_central_differences(
        lambda points: pack_values(list(values), evaluate_nodes(plan, points), len(points))
    )
    log_joint = add_all(reduce_sum(factor.log_density, factor.axes) for factor in plan.graph.factors)
    density = CompiledDensity(plan.free_variables, plan.factors, jobs=1)
    log_density, gradient = density.compute_gradient(point)
    np.testing.assert_allclose(
        log_density, evaluate([log_joint], values)[0] + np.linalg.slogdet(jacobian)[1], atol=1e-6
    )
    np.testing.assert_allclose(gradient[0], compute_central_differences(density.log_density), atol=1e-5)


@pytest.mark.parametrize("case_name", ["independent", "process", "chain", "interleaved"])
def test_recentring_with_normal_likelihood_gives_standard_normal(build_model, case_name):
    node = LATENT_NODES[case_name].replace("{", "{marginalise: false, ", 1)
    plan = build_test_plan(build_model, node, 9, "normal(f + m * x, 0.1)")
    points = np.random.default_rng(0).normal(scale=0.5, size=(8, plan.dimension_count))
    recentred_plan, recentred_points = recentre_plan(plan, points)
    for original_values, recentred_values in zip(
        evaluate_nodes(plan, points).values(),
        evaluate_nodes(recentred_plan, recentred_points).values(),
        strict=True,
    ):
        np.testing.assert_allclose(original_values, recentred_values, atol=1e-9)
    gradients = CompiledDensity(
        recentred_plan.free_variables, recentred_plan.factors, jobs=1
    ).compute_gradient(points)[1]
    np.testing.assert_allclose(gradients[:, -9:], -points[:, -9:], atol=1e-6)
