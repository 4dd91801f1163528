import numpy as np
import pytest
from infer.toy_targets import ToyTarget

from pgmcli.failures import Failure, sampling
from pgmcli.failures.formatting import TEMPLATES, format_failures
from pgmcli.infer.chains import Chains
from pgmcli.infer.checks.registry import run_checks


def find_failure_codes(method, value=0.0, **evidence):
    draws = np.full((4, 10, 1), value)
    chains = Chains(ToyTarget(None, [0], [1]), method, draws, draws, 0, None, **evidence)
    return [failure.code for failure in run_checks(chains, "sampler", None, None).failures]


@pytest.mark.parametrize("method", ["exact", "direct", "gibbs", "emcee", "nuts", "laplace"])
def test_non_finite_draws_fail_every_method(method):
    assert find_failure_codes(method, np.inf) == ["non_finite_draws"]


def test_impropriety_suppresses_convergence_failures():
    assert find_failure_codes("emcee", convergence_failures=[Failure("r_hat")]) == ["r_hat"]
    evidence = {"impropriety": Failure("improper"), "convergence_failures": [Failure("r_hat")]}
    assert find_failure_codes("emcee", **evidence) == ["improper"]


def test_every_sampling_template_is_unique_and_formats():
    assert sampling.TEMPLATES.items() <= TEMPLATES.items()
    messages = format_failures(Failure(code, ("x",), 1, 2, "detail") for code in sampling.TEMPLATES)
    assert not any("{" in message for message in messages)
