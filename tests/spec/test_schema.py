from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from pgmcli.spec.keys import build_json_schema

TEST_DIRECTORY = Path(__file__).parent
SPEC_PATHS = [
    TEST_DIRECTORY / "everything.yaml",
    *sorted((TEST_DIRECTORY.parents[1] / "specs").rglob("*.yaml")),
]
VALIDATOR = Draft7Validator(build_json_schema())


def test_schema_conforms_to_draft7():
    Draft7Validator.check_schema(build_json_schema())


@pytest.mark.parametrize("path", SPEC_PATHS, ids=lambda path: path.stem)
def test_valid_specs_pass_schema_validation(path):
    VALIDATOR.validate(yaml.safe_load(path.read_bytes()))


@pytest.mark.parametrize(
    "invalid_section",
    [
        "node: {}",
        "nodes: {a: {dist: flat(), observe: 1}}",
        "data: {t: {values: {x: [1]}, keys: x}}",
        "plates: {p: {level: x}}",
        "factors: {f: {log: a, plates: p}}",
        "sampler: {steps: 5}",
        "sampler: {method: hmc}",
        "report: {parameter: a}",
        "report: {plot: {log: z}}",
        "expect: [{that: a > 0}]",
    ],
)
def test_schema_and_loader_both_reject_invalid_section(write_spec, pgm, invalid_section):
    valid_spec = {"nodes": {"a": "normal(0, 1)"}}
    spec = valid_spec | yaml.safe_load(invalid_section)
    assert VALIDATOR.is_valid(valid_spec)
    assert not VALIDATOR.is_valid(spec)
    pgm("check", write_spec(yaml.safe_dump(spec)), status=2)
