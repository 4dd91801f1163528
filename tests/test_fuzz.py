"""Checks that mutated specs and random expressions either compile or raise `InputError`.

Set PGM_SEEDS=100:5000 to test more seeds.
"""

import contextlib
import os
import random
import re
from pathlib import Path

import pytest
from random_models import generate_model

from pgmcli.distributions import FAMILIES
from pgmcli.errors import InputError
from pgmcli.frontend.builtins.basic import BUILTINS
from pgmcli.spec import keys

SEEDS = range(*map(int, os.environ.get("PGM_SEEDS", "0:4").split(":")))
SPECS_PER_SEED = 50
ROOT = Path(__file__).parent.parent
EXAMPLES = [
    re.sub(r"(?m)(^| )#.*", "", path.read_text()).replace("../data/", f"{ROOT}/data/")
    for path in sorted(ROOT.glob("specs/*.yaml"))
]
TOKEN_PATTERN = re.compile(r"[\w./]+")
NUMBERS = ["0", "1", "2", "-1", "0.5", "3", "1e308", "1e-320", "1e18", "inf", "-inf", "(0/0)"]
SYNTAX_TOKENS = [
    *"[]{}(),:'\"#&*!|>%@-\n\t\0\\",
    "&a ",
    "*a",
    "<<: ",
    "? ",
    "---\n",
    "!!set ",
    "[]",
    "{}",
    "''",
    "é²",
]
KEYS = sorted({key for key_table in vars(keys).values() if isinstance(key_table, dict) for key in key_table})
OPERATORS = ["+", "-", "*", "/", "%", "^", "@", "==", "!=", "<", ">=", "and", "or"]
KEYWORDS = ["over", "within", "by", "fill", "logit", "log", "precision"]
PLATES = ["t", "k", "j", "G", "H", "one"]
VALUES = ["x", "g", "h", "site", "y_gap", "b", "t.n", "'a'", "'zz'", "a", "u", "z", "M", "w", "fixed", "new"]
BASE_SPEC = """\
data: {t: t.csv}
plates: {k: 2, j: {like: k}, G: [a, b, c], H: {levels: h}, one: 1}
nodes:
  a: normal(0, 1)
  u: {plate: G, dist: 'normal(0, 1)'}
  z: {plate: t, dist: 'categorical([0.5, 0.5], over=k)'}
  M: {plate: [k, k], dist: 'lkj(2, over=k)'}
  w: {plate: [G, k], dist: 'dirichlet(1, over=k)'}
  fixed: {plate: k, value: [1, 2]}
"""
TEMPLATES = [
    '  new: "{E}"',
    '  new: "{E}"',
    '  new: {{plate: {P}, value: "{E}"}}',
    '  new: {{plate: [{P}, {P}], dist: "{D}"}}',
    '  new: {{plate: {P}, dist: "{D}"}}',
    '  new: {{plate: t, dist: "normal({E}, 1)", first: "{D}"}}',
    '  new: {{plate: {P}, dist: "{D}", ordered: {P}}}',
    '  new: {{dist: "{D}", observed: "{E}"}}',
    '  new: {{dist: "{D}", observed: n, lower: "{E}"}}',
    '  new: {{dist: "normal(a, 1)", observed: y_gap, is_upper_limit: "{E}"}}',
    '  new: {{dist: "poisson(2)", observed: n, when: "{E}"}}',
    '  new: {{states: [a, b], table: ["{E}", "{E}"]}}',
    '  new: {{selects: "{E}"}}',
    '  new: {{plate: {P}, states: [0, 1]}}\nfactors: {{f: {{plate: {P}, log: "new * {E}"}}}}',
    'report: {{outliers: "{E}", plot: {{x: "{E}"}}}}',
]


def generate_expression(rng, depth):
    def generate_operands(min_count, max_count):
        return ", ".join(
            generate_expression(rng, depth - 1) for _ in range(rng.randint(min_count, max_count))
        )

    if depth <= 0 or rng.random() < 0.25:
        return rng.choice(rng.choice([NUMBERS, VALUES, VALUES]))
    match rng.randrange(8):
        case 0 | 1:
            return f"({generate_operands(1, 1)} {rng.choice(OPERATORS)} {generate_operands(1, 1)})"
        case 2:
            return f"{generate_operands(1, 1)}[{generate_operands(1, 2)}{rng.choice(['', '', ', :'])}]"
        case 3:
            return rng.choice(["[{}]", "stack([{}], k)", "-({})", "(not {})"]).format(generate_operands(1, 2))
    return generate_call(rng, list(BUILTINS), depth)


def generate_call(rng, function_names, depth):
    arguments = [generate_expression(rng, depth - 1) for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 2, 2, 3]))]
    arguments += rng.choices(PLATES, k=rng.choice([0, 0, 0, 1, 1, 2]))
    for keyword in rng.sample(KEYWORDS, rng.choice([0, 0, 0, 1])):
        arguments.append(
            f"{keyword}={rng.choice(PLATES) if keyword == 'over' else generate_expression(rng, 0)}"
        )
    return f"{rng.choice(function_names)}({', '.join(arguments)})"


def generate_expression_spec(rng):
    generators = {
        "E": lambda: generate_expression(rng, rng.randint(1, 3)),
        "D": lambda: generate_call(rng, [*FAMILIES, "mixture", "categorical", "mvnormal", "dirichlet"], 2),
        "P": lambda: rng.choice(PLATES),
    }
    fragment = re.sub(r"\{([EDP])\}", lambda match: generators[match[1]](), rng.choice(TEMPLATES))
    return BASE_SPEC + fragment.replace("{{", "{").replace("}}", "}")


def mutate_spec(rng, text):
    for _ in range(rng.choice([1, 1, 2, 3])):
        tokens, lines = list(TOKEN_PATTERN.finditer(text)), text.splitlines(keepends=True)
        token, line_index = rng.choice(tokens), rng.randrange(len(lines))
        other_token = rng.choice(tokens)[0]
        mutation_kind = rng.randrange(8)
        if mutation_kind < 5:
            replacement = rng.choice(
                [[other_token], [other_token], NUMBERS, SYNTAX_TOKENS, [*KEYS, *BUILTINS, *FAMILIES]][
                    mutation_kind
                ]
            )
            text = text[: token.start()] + replacement + text[token.end() :]
        elif mutation_kind == 5:
            indent = re.match(" *", lines[line_index])[0]
            values = [other_token, f"[{other_token}]", "{}", "[]", ""]
            lines.insert(line_index, f"{indent}{rng.choice(KEYS)}: {rng.choice(values)}\n")
            text = "".join(lines)
        else:
            lines[line_index] = (
                "" if mutation_kind == 6 else rng.choice(rng.choice(EXAMPLES).splitlines(keepends=True))
            )
            text = "".join(lines)
    return text


SPEC_GENERATORS = {
    "example": lambda rng: mutate_spec(rng, rng.choice(EXAMPLES)),
    "random model": lambda rng: mutate_spec(rng, generate_model(rng.random())[0]),
    "expression": generate_expression_spec,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SPEC_GENERATORS)
@pytest.mark.parametrize("seed", SEEDS)
def test_fuzzed_spec_raises_only_input_error(build_model, seed, kind):
    rng, (_, table) = random.Random(seed), generate_model(0)
    for _ in range(SPECS_PER_SEED):
        spec = SPEC_GENERATORS[kind](rng)
        try:
            with contextlib.suppress(InputError):
                build_model(spec, t=table)
        except Exception as error:
            pytest.fail(f"{error!r} from:\n{spec}")
