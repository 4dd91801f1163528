"""Generate docs/reference.md from the compiler's tables: `python tools/write_reference.py`."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from pgmcli.distributions import FAMILIES
from pgmcli.errors import InputError
from pgmcli.frontend import load_model
from pgmcli.frontend.builtins.basic import BUILTINS
from pgmcli.frontend.lowering.expressions import DISTRIBUTION_NAMES
from pgmcli.spec import keys
from pgmcli.spec.records import Overrides

REFERENCE_PATH = Path(__file__).parent.parent / "docs/reference.md"
KEY_TABLES = {
    "The top level": keys.SECTIONS,
    "A node": keys.NODE_KEYS,
    "An entry of `data`": keys.DATA_KEYS,
    "A plate": keys.PLATE_KEYS,
    "A factor": keys.FACTOR_KEYS,
    "`sampler`": keys.SAMPLER_KEYS,
    "`report`": keys.REPORT_KEYS,
    "`report.plot`": keys.PLOT_KEYS,
    "An entry of `expect`": keys.EXPECT_KEYS,
}


def format_table(header: str, rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(
        [f"| {header} |", "|---|---|", *(f"| {name} | {description} |" for name, description in rows)]
    )


def describe_key(key: keys.SpecKey) -> str:
    choices = ", ".join(f"`{choice}`" for choice in key.schema.get("enum", ()))
    default_text = f" Default: `{key.schema['default']}`." if "default" in key.schema else ""
    return key.description + (f" One of {choices}." if choices else "") + default_text


def extract_signature(name: str) -> str:
    """Return the parameter list of `name`, parsed from the error hint for a call without arguments."""
    with tempfile.TemporaryDirectory() as directory:
        spec_path = Path(directory, "spec.yaml")
        spec_path.write_text(f"nodes:\n  probe: {name}()\n")
        try:
            load_model(spec_path, Overrides())
        except InputError as error:
            _, call_prefix, hint_suffix = error.diagnostics[0].hint.partition(f"`{name}(")
            if call_prefix:
                return hint_suffix.partition(")`")[0]
    raise ValueError(f"the error hint for `{name}()` does not contain its signature")


def generate_scalar_rows() -> Iterable[tuple[str, str]]:
    for name, variants in sorted(FAMILIES.items()):
        for variant in variants:
            arguments = [
                parameter if parameter in variants[0].parameters else f"{parameter}=..."
                for parameter in variant.parameters
            ]
            names_by_constraint = defaultdict(list)
            for parameter, domain in zip(variant.parameters, variant.domains, strict=True):
                names_by_constraint[domain.message].append(f"`{parameter}`")
            yield (
                f"`{name}({', '.join(arguments)})`",
                "; ".join(
                    f"{', '.join(names)} {constraint}" for constraint, names in names_by_constraint.items()
                ),
            )


def group_by_signature(names: Iterable[str]) -> Iterable[tuple[str, str]]:
    signatures = sorted((extract_signature(name), name) for name in names)
    return sorted(
        (", ".join(f"`{name}`" for _, name in group), f"`({arguments})`")
        for arguments, group in groupby(signatures, key=lambda signature: signature[0])
    )


def render_reference() -> str:
    blocks = [
        "# Reference",
        "<!-- Written by tools/write_reference.py. Edit the code, and run that. -->",
        "Every key, distribution and function that `pgm` accepts. `pgm schema` gives the keys to\n"
        "[an editor](commands.md#completion).",
        "## Keys",
        "[language.md](language.md) and [data.md](data.md) show how they go together.",
    ]
    for heading, key_table in KEY_TABLES.items():
        rows = ((f"`{name}`", describe_key(key)) for name, key in key_table.items())
        blocks += [f"### {heading}", format_table("key | meaning", rows)]
    blocks += [
        "## Distributions",
        "[distributions.md](distributions.md) has the densities, and the rules that tie arguments together.",
        format_table("of single numbers | arguments", generate_scalar_rows()),
        format_table(
            "vector and composed | arguments", group_by_signature(set(DISTRIBUTION_NAMES) - set(FAMILIES))
        ),
        "## Functions",
        "Their meanings and further options are under [expressions](language.md#expressions) and\n"
        "[matrices and kernels](distributions.md#matrices-and-kernels).",
        format_table("function | arguments", group_by_signature(BUILTINS)),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
