"""Rebuild a model as a generative process, in which every random node is latent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pgmcli.distributions.base import DataclassDistribution, Distribution, DrawContext, Requirement
from pgmcli.errors import Diagnostics, InputError
from pgmcli.expr.graph import Array, Expr
from pgmcli.frontend.declarations.cycles import define_component
from pgmcli.frontend.declarations.factors import build_factor_term
from pgmcli.frontend.dependencies import find_parents, find_strong_components
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.model.model import ModelIR
from pgmcli.model.nodes import EMPTY_MASK, Node
from pgmcli.model.quadrature_error import Approximation
from pgmcli.model.records import MarkovField
from pgmcli.model.values import Column, to_numeric
from pgmcli.spec.expression.ast import Infix, Syntax
from pgmcli.spec.records import Identifier, NodeSpec


@dataclass(frozen=True)
class GenerativeProcess:
    model: ModelIR  # the original model, with its observations
    nodes: Mapping[str, Node]  # without observations, in topological order
    fields: Sequence[MarkovField]
    approximations: Sequence[Approximation]

    @property
    def observed_nodes(self) -> list[Node]:
        """The observed nodes of `model`, in declaration order."""
        return [node for node in self.model.declared_nodes if node.observation]


def build_process(model: ModelIR) -> GenerativeProcess:
    model.require_distributions()
    _check_forward_sampling(model)
    specs = {name: remove_observation(spec, model.nodes[name]) for name, spec in model.spec.nodes.items()}
    scope = model.scope.copy()
    scope.explicitly_plated = set(scope.explicitly_plated)
    parents = find_parents(replace(model.spec, nodes=specs), scope, Diagnostics())
    nodes: dict[str, Node] = {}
    scope.nodes |= dict.fromkeys(specs)
    for names in find_strong_components(parents):
        for node in define_component({n: specs[n] for n in names}, parents, scope, {n: {} for n in names}):
            cycle = [_fix_excluded_elements(cycle_node, model) for cycle_node in node.cycle]
            nodes[node.name] = replace(_fix_excluded_elements(node, model), cycle=cycle)
            scope.nodes[node.name] = node.value
    terms = {name: build_factor_term(factor, scope) for name, factor in model.spec.factors.items()}
    fields = [
        MarkovField(f.members, f.parents, tuple(terms[t.name] for t in f.terms)) for f in model.markov_fields
    ]
    return GenerativeProcess(model, nodes, fields, scope.quadrature.approximations)


def remove_observation(spec: NodeSpec, node: Node) -> NodeSpec:
    """Return `spec` without its observation fields, with the plates of `node` made explicit."""
    if node.observation is None:
        return spec
    plates = tuple(Identifier(plate.name, spec.location) for plate in node.plates)
    return replace(spec, plate=plates, observed=None, is_upper_limit=None, is_lower_limit=None, when=None)


def find_censoring_thresholds(model: ModelIR, node: Node) -> tuple[Expr | None, Expr | None]:
    """Return the upper and lower thresholds implied by flags on the observed value, like `y <= 0`."""
    spec, lowering = model.spec.nodes[node.name], Lowering(model.scope.copy(), prefer_columns=True)

    def find_threshold(flag: Syntax | None, operator: str, reversed_operator: str) -> Expr | None:
        if not isinstance(flag, Infix) or len(flag.operators) != 1 or not node.observation:
            return None
        left, right = lowering.lower_values(flag.operands)
        for operand, threshold, expected in ((left, right, operator), (right, left, reversed_operator)):
            expr = operand.numeric if isinstance(operand, Column) else operand.expr
            if expr is node.observation.values and flag.operators[0] in (expected, "=="):
                return to_numeric(threshold, flag.location).expr
        return None

    return find_threshold(spec.is_upper_limit, "<=", ">="), find_threshold(spec.is_lower_limit, ">=", "<=")


def _check_forward_sampling(model: ModelIR) -> None:
    diagnostics = Diagnostics()
    for node in model.declared_nodes:
        if node.distribution and not node.is_field_member and not node.dist.is_proper:
            message = f"`{node.name}` has an improper prior, so no value can be drawn"
            hint = f"specify a proper prior, as in --set '{node.name}=normal(0, 10)'"
            diagnostics.add_error(message, node.location, hint)
    diagnostics.raise_errors()
    field_terms = {term.name for field in model.markov_fields for term in field.terms}
    child_fields = [f for f in model.markov_fields if any(model.nodes[p].distribution for p in f.parents)]
    child_terms = {term.name for field in child_fields for term in field.terms}
    for name, factor in model.spec.factors.items():
        if name not in field_terms or (name in child_terms and not factor.normalise):
            message = f"the factor `{name}` reweights nodes with distributions, preventing forward sampling"
            hint = "rewrite the factor as a distribution, or as a normalised factor of nodes with `states`"
            raise InputError(message, factor.location, hint)


def _fix_excluded_elements(node: Node, model: ModelIR) -> Node:
    observation = model.nodes[node.name].observation
    if observation is None or observation.unmodelled_mask is EMPTY_MASK:
        return node
    if node.is_field_member:
        message = f"`{node.name}` cannot be drawn: `when` is unsupported in a Markov random field"
        raise InputError(message, node.location)
    distribution = _PartiallyFixed(node.dist, observation.unmodelled_mask, observation.values)
    return replace(node, distribution=distribution)


@dataclass(frozen=True)
class _PartiallyFixed(DataclassDistribution):
    """A distribution whose draws equal `values` at the elements that `when` excludes."""

    base: Distribution
    fixed_mask: Expr
    values: Expr

    @property
    def is_discrete(self) -> bool:
        return self.base.is_discrete

    def get_arguments(self) -> tuple[Expr, ...]:
        return self.base.get_arguments()

    def get_requirements(self) -> list[Requirement]:
        return self.base.get_requirements()

    def get_bounds(self) -> tuple[Expr, Expr]:
        return self.base.get_bounds()

    def is_in_support(self, x: Expr) -> Expr:
        return self.base.is_in_support(x)

    def log_density(self, x: Expr) -> Expr:
        return self.base.log_density(x)

    def draw_samples(self, context: DrawContext) -> Array:
        is_fixed = context.evaluate(self.fixed_mask) != 0
        return np.where(is_fixed, context.evaluate(self.values), self.base.draw_samples(context))
