"""Compute the centre of each mixture component or discrete state of a node, and combine them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pgmcli.distributions import Distribution, Mixture, Truncated
from pgmcli.distributions.combinators import Switch
from pgmcli.expr.graph import Expr, find_inputs, substitute, to_expr
from pgmcli.expr.ops.arithmetic import add_all, equal, exp, maximum, where
from pgmcli.model import ModelIR, Node

MAX_STATE_COUNT = 6
ONE = to_expr(1)


@dataclass(frozen=True)
class CentreComponent:
    centre: Expr | None  # before truncation
    names: tuple[str, ...] = ()
    weight: Expr = ONE
    is_truncated: bool = False
    is_smoothed: bool = False  # row latents were replaced by the centres of their priors

    def substitute(self, replacements: dict[Expr, Expr]) -> CentreComponent:
        centre = None if self.centre is None else substitute([self.centre], replacements)[0]
        return replace(self, centre=centre, weight=substitute([self.weight], replacements)[0])


def list_components(dist: Distribution) -> list[CentreComponent]:
    """Return the components of `dist`, with nested mixtures flattened."""
    if isinstance(dist, Mixture):
        components = []
        for number, (weight, component) in enumerate(zip(dist.weights, dist.components, strict=True), 1):
            for inner in list_components(component):
                names = (f"component {number}", *inner.names)
                components.append(replace(inner, names=names, weight=weight * inner.weight))
        return components
    if isinstance(dist, Truncated):
        return [replace(component, is_truncated=True) for component in list_components(dist.base)]
    if isinstance(dist, Switch):
        a, b = (combine_components(list_components(branch), dist.is_discrete) for branch in (dist.a, dist.b))
        centre = None if a.centre is None or b.centre is None else where(dist.condition, a.centre, b.centre)
        return [CentreComponent(centre, is_truncated=a.is_truncated or b.is_truncated)]
    return [CentreComponent(dist.get_centre())]


def get_row_latents(model: ModelIR, node: Node) -> dict[Expr, Node]:
    """Return the latent nodes on the plates of `node`, keyed by variable, in reverse topological order."""
    latents = (n for n in reversed(model.latent_nodes) if n.plates == node.plates and not n.is_observed)
    return {latent.variable: latent for latent in latents if latent.variable is not None}


def split_by_state(
    model: ModelIR, components: Sequence[CentreComponent], latents: dict[Expr, Node]
) -> Iterator[CentreComponent]:
    """Split `components` by the states of the discrete `latents`, weighted by their prior."""
    for component in components:
        inputs = [] if component.centre is None else find_inputs(component.centre)
        for states in model.scope.enumerate_assignments((x for x in inputs if x in latents), MAX_STATE_COUNT):
            names, weight = list(component.names), ONE
            for variable, state in states.items():
                node, index = latents[variable], int(state.literal or 0)
                names.append(f"{node.name} = {node.state_labels[index] if node.state_labels else index}")
                if node.chain_axis or node.is_field_member:  # the marginal prior of one row is unavailable
                    weight *= equal(variable, state)
                else:
                    weight *= exp(substitute([node.dist.checked_log_density(state)], states)[0])
            branch = component.substitute(states)
            yield replace(branch, names=tuple(names), weight=branch.weight * weight)


def has_single_centre(components: Sequence[CentreComponent]) -> bool:
    return len({component.centre for component in components}) == 1


def combine_components(components: Sequence[CentreComponent], is_discrete: bool) -> CentreComponent:
    """Combine `components` into one fitted value, independently of their order.

    A discrete mixture uses its mean. A continuous one uses the component of largest weight, since outliers
    would bias the mean.
    """
    is_truncated = any(component.is_truncated for component in components)
    is_smoothed = any(component.is_smoothed for component in components)
    summary = CentreComponent(components[0].centre, is_truncated=is_truncated, is_smoothed=is_smoothed)
    if has_single_centre(components):
        return summary
    pairs = [(component, component.centre) for component in components if component.centre is not None]
    if is_discrete and len(pairs) == len(components):
        mean = add_all(component.weight * centre for component, centre in pairs)
        return replace(summary, centre=mean, names=("mixture mean",))
    (first, main_centre), *others = [pair for pair in pairs if find_inputs(pair[1])] or pairs
    max_weight = first.weight
    for component, centre in others:
        main_centre = where(component.weight > max_weight, centre, main_centre)
        max_weight = maximum(component.weight, max_weight)
    return replace(summary, centre=main_centre, names=("main component",) if others else first.names)


def compute_fitted_value(model: ModelIR, node: Node) -> Expr | None:
    """Return the fitted value of `node`. Counts average over states, which would absorb the residual."""
    components = list_components(node.dist)
    if node.dist.is_discrete:
        components = list(split_by_state(model, components, get_row_latents(model, node)))
    return combine_components(components, node.dist.is_discrete).centre
