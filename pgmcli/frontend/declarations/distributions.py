"""Lowers the call of a distribution to a `Distribution`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from pgmcli import distributions
from pgmcli.distributions import FAMILIES, Dirichlet, Distribution, Mixture, Multinomial, Univariate
from pgmcli.distributions.discrete import BetaBinomial
from pgmcli.errors import InputError, Location, suggest_name
from pgmcli.expr.graph import Axis, Expr, count_elements, iota, to_expr
from pgmcli.expr.linalg.structure import get_auxiliary_axis
from pgmcli.expr.ops.indexing import rename_axis, take
from pgmcli.frontend.builtins.basic import BUILTINS
from pgmcli.frontend.lowering.expressions import DISTRIBUTION_NAMES, Lowering
from pgmcli.frontend.lowering.registry import bind_arguments, resolve_over_plate
from pgmcli.model import plates as model_plates
from pgmcli.model.plates import (
    Plate,
    Plates,
    SizeDiagnostic,
    check_element_count,
    find_square_plates,
    format_plates,
)
from pgmcli.model.values import Numeric, to_numeric
from pgmcli.spec.expression.ast import Call, ListLiteral, Syntax


def is_distribution(syntax: Syntax) -> bool:
    return isinstance(syntax, Call) and syntax.function.name in DISTRIBUTION_NAMES


def require_tail_probabilities(
    dist: Distribution, plates: Plates, operation: str, location: Location
) -> Univariate:
    if not isinstance(dist, Univariate):
        raise InputError(f"only a univariate distribution can be {operation}", location)
    for component in dist.components if isinstance(dist, Mixture) else [dist]:
        if isinstance(component, BetaBinomial):
            if not component.n.is_fixed:
                raise InputError(f"a `betabinomial` can be {operation} only if its `n` is fixed", location)
            term_count = count_elements(model_plates.get_plate_axes(plates)) * component.count_tail_terms()
            description = f"the sum over the counts of a {operation} `betabinomial`"
            check_element_count(term_count, description, location)
    return dist


@dataclass
class DistributionBuilder:
    """Builds the distribution of one node, whose arguments must be indexed only by its `plates`."""

    lowering: Lowering
    node_name: str
    plates: Plates
    argument_locations: dict[Expr, Location] = field(default_factory=dict)

    def build_distribution(self, syntax: Syntax) -> Distribution:
        if not isinstance(syntax, Call) or not is_distribution(syntax):
            if isinstance(syntax, Call) and (name := syntax.function.name) not in BUILTINS:
                hint = suggest_name(name, DISTRIBUTION_NAMES)
                raise InputError(f"`{name}` is not a distribution", syntax.function.location, hint)
            hint = "write a call such as `normal(0, 1)`, or put a formula under `value`"
            raise InputError(f"expected a distribution for `{self.node_name}`", syntax.location, hint)
        match syntax.function.name:
            case "mixture":
                return self._build_mixture(syntax)
            case "categorical":
                return self._build_categorical_dist(syntax)
            case "dirichlet":
                args = bind_arguments(syntax, ("alpha",), ("over",))
                event_plate = self._resolve_event_plate(syntax)
                return Dirichlet(event_plate.axis, self._lower_vector_argument(args["alpha"], event_plate))
            case "multinomial":
                args = bind_arguments(syntax, ("n", "p"), ("over",))
                event_plate = self._resolve_event_plate(syntax)
                n = self._lower_scalar_argument(syntax, args, "n", event_plate)
                return Multinomial(event_plate.axis, n, self._lower_vector_argument(args["p"], event_plate))
            case "mvnormal" | "mvstudent_t":
                return self._build_elliptical_dist(syntax)
            case "lkj":
                return self._build_lkj(syntax)
        families, keywords = FAMILIES[syntax.function.name], {key.name for key, _ in syntax.keywords}
        family = next((family for family in families if keywords <= set(family.parameters)), families[0])
        args = bind_arguments(syntax, tuple(family.parameters))
        return family(*self.lower_arguments([args[name] for name in family.parameters]))

    def apply_truncation(
        self, dist: Distribution, lower: Syntax | None, upper: Syntax | None
    ) -> Distribution:
        if (bound_syntax := lower or upper) is None:
            return dist
        dist = require_tail_probabilities(dist, self.plates, "truncated", bound_syntax.location)
        low = self.lower_arguments([lower])[0] if lower else to_expr(-math.inf)
        high = self.lower_arguments([upper])[0] if upper else to_expr(math.inf)
        return distributions.Truncated(dist, low, high)

    def lower_arguments(self, items: list[Syntax] | tuple[Syntax, ...]) -> list[Expr]:
        return list(map(self.bind_to_plates, self.lowering.lower_numerics(items), items, strict=True))

    def bind_to_plates(self, value: Numeric, syntax: Syntax) -> Expr:
        expr = self._register_argument(value, syntax, self.plates)
        model_plates.broadcast_plates(syntax.location, value.plates, self.plates)
        return expr

    def _register_argument(self, value: Numeric, syntax: Syntax, allowed_plates: Plates) -> Expr:
        if plate := model_plates.find_extra_plate(value.plates, allowed_plates):
            message = f"an argument is indexed {'twice ' * bool(plate.row_plate)}by plate `{plate.name}`"
            message += f", but `{self.node_name}` is indexed by {format_plates(self.plates)}"
            hint = f"add `{plate.name}` to the node's `plate`, index it by a label, or sum over it"
            raise InputError(message, syntax.location, hint)
        self.argument_locations.setdefault(value.expr, syntax.location)
        return value.expr

    def _resolve_event_plate(self, call: Call) -> Plate:
        """Return the plate that indexes one draw. Each row of a square node is a separate draw."""
        name, plate = call.function.name, resolve_over_plate(call, self.lowering.scope)
        if plate not in self.plates:
            message = f"the event axis `{plate.name}` of `{name}` is not a plate of `{self.node_name}`"
            raise InputError(message, call.location, f"add `{plate.name}` to the node's `plate`")
        return plate.column_plate if plate in find_square_plates(self.plates) else plate

    def _lower_vector_argument(self, syntax: Syntax, event_plate: Plate) -> Expr:
        plate = event_plate.row_plate or event_plate
        is_nested = isinstance(syntax, ListLiteral) and any(isinstance(x, ListLiteral) for x in syntax.items)
        list_plates = (plate, event_plate) if is_nested and event_plate.row_plate else (plate,)
        value = to_numeric(self.lowering.lower_array(syntax, list_plates), syntax.location)
        expr = self._register_argument(value, syntax, (*self.plates, plate))
        return expr if event_plate in value.plates else rename_axis(expr, plate.axis, event_plate.axis)

    def _lower_scalar_argument(self, call: Call, args: Mapping[str, Syntax], name: str, plate: Plate) -> Expr:
        """Lower the argument `name`, which must be constant along the event plate `plate`."""
        value = self.lowering.lower_numeric(args[name])
        if plate in value.plates:
            message = f"`{name}` of `{call.function.name}` cannot vary along `{plate.name}`"
            raise InputError(f"{message}, the event axis", args[name].location)
        return self._register_argument(value, args[name], self.plates)

    def _build_elliptical_dist(self, call: Call) -> Distribution:
        is_normal = call.function.name == "mvnormal"
        has_precision = is_normal and any(key.name == "precision" for key, _ in call.keywords)
        name = "precision" if has_precision else "cov"
        args = bind_arguments(call, ("mu", name) if is_normal else ("nu", "mu", name), ("over",))
        event_plate, syntax = self._resolve_event_plate(call), args[name]
        plate = event_plate.row_plate or event_plate
        mu = self._lower_vector_argument(args["mu"], event_plate)
        value = to_numeric(self.lowering.lower_array(syntax, (plate, plate.column_plate)), syntax.location)
        if plate not in find_square_plates(value.plates):
            message = f"`{name}` must be a matrix on `[{plate.name}, {plate.name}]`"
            message += f", but is indexed by {format_plates(value.plates)}"
            hint = f"for independent elements write `diag(v, {plate.name})`"
            raise InputError(message, syntax.location, hint)
        matrix = self._register_argument(value, syntax, (*self.plates, plate.column_plate))
        column_axis = plate.column_plate.axis
        if event_plate.row_plate:
            column_axis = get_auxiliary_axis(event_plate.axis)
            matrix = take(matrix, {plate.axis: iota(event_plate.axis), event_plate.axis: iota(column_axis)})
        if is_normal:
            return distributions.MvNormal(event_plate.axis, column_axis, mu, **{name: matrix})
        nu = self._lower_scalar_argument(call, args, "nu", event_plate)
        return distributions.MvStudentT(event_plate.axis, column_axis, mu, matrix, nu=nu)

    def _build_lkj(self, call: Call) -> Distribution:
        args = bind_arguments(call, ("eta",), ("over",))
        plate = resolve_over_plate(call, self.lowering.scope)
        if plate not in find_square_plates(self.plates):
            detail = f"`{self.node_name}` is indexed by {format_plates(self.plates)}"
            message = f"a draw of `lkj` is a square matrix, but {detail}"
            raise InputError(message, call.location, f"give the node `plate: [{plate.name}, {plate.name}]`")
        eta = self._lower_scalar_argument(call, args, "eta", plate)
        return distributions.Lkj(plate.axis, plate.column_plate.axis, eta)

    def _build_categorical_dist(self, call: Call) -> Distribution:
        parameter_name = "logit" if any(keyword.name == "logit" for keyword, _ in call.keywords) else "p"
        args = bind_arguments(call, (parameter_name,), ("over",))
        plate, syntax = resolve_over_plate(call, self.lowering.scope), args[parameter_name]
        value = to_numeric(self.lowering.lower_array(syntax, (plate,)), syntax.location)
        if plate in find_square_plates(value.plates):
            message = f"`{parameter_name}` must be a vector on `{plate.name}`, not a matrix"
            raise InputError(message, syntax.location, "select a row, as in `M[previous, :]`")
        weights, axis = self._register_argument(value, syntax, (*self.plates, plate)), plate.axis
        size = model_plates.count_declared_elements((*self.plates, plate))
        check_element_count(size, f"the probabilities of `{self.node_name}`", call.location, SizeDiagnostic)
        if plate in self.plates:
            axis = Axis(plate.name, plate.size, plate.axis.static)
            weights = rename_axis(weights, plate.axis, axis)
        return distributions.Categorical(axis, **{parameter_name: weights})

    def _build_mixture(self, call: Call) -> Distribution:
        args = bind_arguments(call, ("weights", "components"))
        weights, dists = args["weights"], args["components"]
        usage = "write `mixture([w, 1 - w], [normal(0, 1), normal(0, 10)])`"
        if not isinstance(weights, ListLiteral) or not isinstance(dists, ListLiteral) or not dists.items:
            message = "`mixture` takes a list of weights and a list of distributions"
            raise InputError(message, call.location, usage)
        if len(weights.items) != len(dists.items):
            message = f"`mixture` has {len(weights.items)} weights for {len(dists.items)} distributions"
            raise InputError(message, call.location, usage)
        components: list[Univariate] = []
        for item in dists.items:
            component = self.build_distribution(item)
            if not isinstance(component, Univariate) or not component.is_proper:
                message = f"a mixture component of `{self.node_name}` must be proper and univariate"
                raise InputError(message, item.location)
            if components and component.is_discrete != components[0].is_discrete:
                message = f"the mixture of `{self.node_name}` has both discrete and continuous components"
                raise InputError(message, item.location)
            components.append(component)
        return Mixture(tuple(self.lower_arguments(weights.items)), tuple(components))
