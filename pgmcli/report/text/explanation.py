"""Format the factorisation, conditional independences and rewrite plan of a model."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from pgmcli.errors import format_names
from pgmcli.expr.graph import count_elements
from pgmcli.model import ModelIR
from pgmcli.model.graph import structure
from pgmcli.model.graph.structure import FactorisationTerm, build_random_graph, factorise_model
from pgmcli.report.text.formatting import sanitise_text
from pgmcli.report.text.latex import format_latex_line
from pgmcli.report.text.mathtext import typeset_label
from pgmcli.rewrite import Plan

MAX_INDEPENDENCES = 40


def explain_as_json(
    model: ModelIR, plan: Plan | None, sampler: str | None, solver: str | None
) -> dict[str, Any]:
    factors = []
    for factor in factorise_model(model):
        members = {"members": list(factor.nodes)} if len(factor.nodes) > 1 else {}
        factors.append({"node": factor.name, "parents": list(factor.parents), **members})
    if plan is None:
        return {"factors": factors, "marginalised": [], "dimensions": None}
    plan_fields = {"marginalised": list(plan.marginalised_names), "dimensions": plan.dimension_count}
    return {"factors": factors, **plan_fields, "sampler": sampler, "solver": solver}


def explain_as_text(model: ModelIR, plan: Plan | None, sampler: str | None, solver: str | None) -> str:
    sections = {"Joint density": list(_format_factors(model))}
    sections["Independences"] = list(_format_independences(model))
    if plan:
        sections["Rewrites"] = list(_format_rewrites(plan)) or ["none apply"]
        sizes = [(block.node.name, count_elements(block.free_variable.axes)) for block in plan.sampled_nodes]
        names = ", ".join(name + f" ({size:,})" * (size > 1) for name, size in sizes)
        sections["Sampler"] = [f"It samples {names}."] * bool(sizes) + [sampler or ""]
        sections["Solver of `pgm fit`"] = [solver or ""]
    blocks = ("\n  ".join([title, *map(sanitise_text, lines)]) for title, lines in sections.items() if lines)
    return "\n\n".join(blocks)


def explain_as_latex(model: ModelIR) -> str:
    def format_symbol(name: str) -> str:
        node = model.nodes.get(name)
        return rf"\mbox{{{format_latex_line(typeset_label(name, node.label if node else None))}}}"

    factors = list(factorise_model(model))
    terms = []
    for factor in factors:
        products = (rf"\prod_{{{format_symbol(plate)}}} " for plate in _list_factor_plates(model, factor))
        terms.append("".join(products) + _format_term(factor, format_symbol, r"\mid", r"\psi"))
    all_symbols = ", ".join(format_symbol(name) for factor in factors for name in factor.nodes)
    relation = r"\propto" if build_random_graph(model).always_conditioned else "="
    return rf"\[ p({all_symbols}) {relation} " + "\n  \\; ".join(terms) + r" \]"


def _list_factor_plates(model: ModelIR, factor: FactorisationTerm) -> list[str]:
    """Return the names of the plates that replicate `factor`. A field is a single factor, with none."""
    if not factor.nodes:
        return [axis.name for term in model.extra_terms if term.name == factor.name for axis in term.axes]
    node = model.nodes[factor.nodes[0]]
    if len(factor.nodes) > 1 or any(node.name in field.members for field in model.markov_fields):
        return []
    return [plate.name for plate in node.plates if not node.distribution or plate.axis in node.term_axes]


def _format_term(
    factor: FactorisationTerm, format_symbol: Callable[[str], str], separator: str, potential_symbol: str
) -> str:
    nodes, parents = (", ".join(map(format_symbol, names)) for names in (factor.nodes, factor.parents))
    if not nodes:
        return f"{potential_symbol}({parents})"
    return f"p({nodes} {separator} {parents})" if parents else f"p({nodes})"


def _format_factors(model: ModelIR) -> Iterator[str]:
    factors = list(factorise_model(model))
    factor_names = {factor.name for factor in factors}
    for factor in factors:
        plates = _list_factor_plates(model, factor)
        fields = (field for field in model.markov_fields if field.members[0] in factor.nodes)
        terms = [term.name for field in fields for term in field.terms if term.name not in factor_names]
        observed_names = [name for name in factor.nodes if model.nodes[name].is_observed]
        subject = f"{format_names(observed_names)} " if len(factor.nodes) > 1 else ""
        conditions = {
            f"for each of {' and '.join(plates)}": bool(plates),
            f"the normalised product of {format_names(terms)}": bool(terms),
            "given its preceding elements": factor.name in factor.parents,
            f"{subject}observed": bool(observed_names),
        }
        notes = ", ".join(note for note, is_applicable in conditions.items() if is_applicable)
        yield f"{_format_term(factor, str, '|', factor.name):<44}  {notes}".replace("`", "").rstrip()


def _format_independences(model: ModelIR) -> Iterator[str]:
    """Yield the local independences, or none if extra terms or multi-node chains add dependencies."""
    graph = build_random_graph(model)
    if graph.parents.keys() - model.nodes.keys() or any(len(node.cycle) > 1 for node in model.random_nodes):
        return
    for name, others, parents in islice(structure.iter_local_independences(graph), MAX_INDEPENDENCES):
        condition = f" | {', '.join(parents)}" if parents else ""
        yield f"{name} ⊥ {format_names(others, 12)}{condition}".replace("`", "")


def _format_rewrites(plan: Plan) -> Iterator[str]:
    names = {node.variable: node.name for node in plan.model.latent_nodes}
    for step in plan.steps:
        size = sum(count_elements(variable.axes) for variable in step.variables)
        nodes = [plan.model.nodes[names[variable]] for variable in step.variables if variable in names]
        if not nodes:
            yield f"the components of a `mixture`: {step.description}"
        elif nodes[0].is_observed:
            yield f"{format_names([nodes[0].name])}: {step.description}"
        else:
            yield f"{format_names(n.name for n in nodes)}: {step.description} ({size:,} fewer to sample)"
    for factor in plan.summarised_factors:
        subject = factor.display_name if factor.node else "the residual likelihood"
        yield f"{subject}: {count_elements(factor.axes):,} normal terms reduced to sufficient statistics"
    for variable, node in plan.graph.latents.items():
        if not node.marginalise:
            yield f"`{node.name}` is not marginalised, since it has `marginalise: false`"
        elif variable in plan.skip_reasons:
            yield f"`{node.name}` is not marginalised, since {plan.skip_reasons[variable]}"
        if variable in plan.pseudo_observations:
            yield f"`{node.name}`: each element is partially centred, according to its likelihood precision"
    yield from plan.model.scope.notes
