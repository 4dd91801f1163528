import re

import numpy as np
import pyagrum
import pytest

from pgmcli.discrete.formats import read_network
from pgmcli.errors import InputError

CARDINALITIES = {"A": 2, "B": 3, "C": 4, "D": 2, "E": 3}


def read_joint(path):
    operands = []
    for block in read_network(path).named_network.network.blocks:
        for scope, log_table in zip(block.scopes, block.log_tables, strict=True):
            operands += [np.exp(log_table), scope.tolist()]
    return np.einsum(*operands, list(range(len(CARDINALITIES))))


def compute_joint(tensors):
    joint = np.ones(list(CARDINALITIES.values()))
    for index in np.ndindex(joint.shape):
        states = dict(zip(CARDINALITIES, index, strict=True))
        for tensor in tensors:
            joint[index] *= tensor[{name: states[name] for name in tensor.names}]
    return joint


def fill_tensor(tensor):
    return tensor.fillWith(np.random.default_rng(0).uniform(0.1, 1, tensor.domainSize()).tolist())


def save_bayesian_network(path):
    network = pyagrum.BayesNet()
    for name, size in CARDINALITIES.items():
        network.add(name, size)
    for arc in ("CD", "AD", "BD", "BE", "AE"):
        network.addArc(*arc)
    for name in CARDINALITIES:
        fill_tensor(network.cpt(name)).normalizeAsCPT()
    pyagrum.saveBN(network, str(path))
    return compute_joint([network.cpt(name) for name in CARDINALITIES])


def save_markov_field(path):
    field = pyagrum.MarkovRandomField()
    for name, size in CARDINALITIES.items():
        field.add(name, size)
    tensors = [fill_tensor(field.addFactor(list(scope))) for scope in ("CAB", "AB", "EDC", "DA", "E")]
    pyagrum.saveMRF(field, str(path))
    return compute_joint(tensors)


@pytest.mark.parametrize("save_model", [save_bayesian_network, save_markov_field])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_joint_matches_pyagrum(tmp_path, save_model, newline):
    path = tmp_path / "model.uai"
    expected = save_model(path)
    np.testing.assert_allclose(read_joint(path), expected, rtol=1e-4)
    path.write_text(re.sub(r" +\n", "\n", path.read_text()), newline=newline)
    np.testing.assert_allclose(read_joint(path), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("save_model", "pattern"),
    [
        (save_bayesian_network, r"  (?= #)"),
        (save_bayesian_network, r"# A"),
        (save_markov_field, r"# nbr \w+"),
        (save_markov_field, r"# \{.*"),
    ],
)
def test_edited_file_is_rejected_as_ambiguous(tmp_path, save_model, pattern):
    path = tmp_path / "model.uai"
    save_model(path)
    path.write_text(re.sub(pattern, "", path.read_text()))
    with pytest.raises(InputError, match=r"model.uai:\d+.*ambiguous.*pyAgrum"):
        read_network(path)


def test_non_pyagrum_comments_preserve_standard_table_order(tmp_path):
    text = (
        "BAYES 5 2 3 4 2 3 5 1 0 1 1 1 2 1 4\n3 0 1 3   # D given A and B\n2 .5 .5 3 .2 .3 .5 4 .1 .2 .3 .4"
    )
    text += " 3 .2 .3 .5 12 .1 .9 .2 .8 .3 .7 .4 .6 .5 .5 .6 .4"
    (tmp_path / "commented.uai").write_text(text)
    (tmp_path / "plain.uai").write_text(re.sub("#.*", "", text))
    np.testing.assert_array_equal(read_joint(tmp_path / "commented.uai"), read_joint(tmp_path / "plain.uai"))
