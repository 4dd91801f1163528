"""Partially evaluate formulas for new rows: subexpressions on unchanged plates keep fitted values."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from pgmcli.errors import InputError, Location
from pgmcli.frontend.builtins.basic import BUILTINS
from pgmcli.frontend.dependencies import iter_references
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.frontend.lowering.registry import OVER_ARGUMENT_INDEX
from pgmcli.model.plates import Plate, Plates
from pgmcli.model.scope import Scope
from pgmcli.model.values import Value
from pgmcli.spec.expression.ast import Call, Infix, ListLiteral, Name, Subscript, Syntax, Unary, get_children

PLATE_PRESERVING_FUNCTIONS = ("cumsum", "softmax", "dct", "idct", "shift", "roll")
USE_RUN_HINT = (
    "append the new rows to the fitted table with empty observed cells, and predict them with `pgm run`"
)


def make_coupling_error(subject: str, plate: Plate, location: Location) -> InputError:
    noun = "rows" if plate.table else "labels"
    message = f"{subject} couples the {noun} of `{plate.name}`, so new {noun} cannot be predicted separately"
    return InputError(message, location, USE_RUN_HINT)


@dataclass(frozen=True)
class FittedValues:
    """A cache of the value of each syntax node in the fitted model."""

    scope: Scope
    _cache: dict[int, tuple[Syntax, Value | None]] = field(default_factory=dict)

    def get_value(self, syntax: Syntax, columns_first: bool = False) -> Value | None:
        """Return the fitted value of `syntax`, or None if it has none, as for a distribution or a plate."""
        if id(syntax) not in self._cache:
            try:
                value = Lowering(self.scope, columns_first).lower_value(syntax)
            except InputError:
                value = None
            self._cache[id(syntax)] = syntax, value  # the reference prevents reuse of its id
        return self._cache[id(syntax)][1]

    def get_plates(self, syntax: Syntax, columns_first: bool = False) -> Plates:
        value = self.get_value(syntax, columns_first)
        return value.plates if value else ()

    def list_indexed_plates(self, lookup: Subscript, columns_first: bool = False) -> list[Plate]:
        pairs = zip(self.get_plates(lookup.target, columns_first), lookup.indices, strict=False)
        return [plate for plate, index in pairs if index is not None]


@dataclass(frozen=True)
class PartialEvaluator:
    fitted_values: FittedValues
    scope: Scope  # for the new rows; each evaluated subexpression is added to it as a node
    changed_plates: Collection[Plate]  # the fitted plates that are replaced
    shared_plates: Collection[Plate]  # the changed plates whose labels keep their meaning
    columns_first: bool = False
    bound_variables: frozenset[str] = frozenset()  # variables of integration

    def __call__(self, syntax: Syntax) -> Syntax:
        if isinstance(syntax, Call | Subscript) or (isinstance(syntax, Infix) and "@" in syntax.operators):
            references = iter_references(syntax) if self.bound_variables else ()
            is_bound = any(reference.name in self.bound_variables for reference in references)
            value = None if is_bound else self.fitted_values.get_value(syntax, self.columns_first)
            if value and not self.filter_changed_plates(value.plates):
                name = f"fitted {len(self.scope.nodes)}"
                self.scope.nodes[name] = value
                return Name(syntax.location, name)
            for plate in self.filter_changed_plates(list(self._iter_coupled_plates(syntax, value))):
                subject = f"`{syntax.function.name}`" if isinstance(syntax, Call) else "the expression"
                raise make_coupling_error(subject, plate, syntax.location)
        match syntax:
            case Unary():
                return replace(syntax, operand=self(syntax.operand))
            case Infix():
                return replace(syntax, operands=tuple(map(self, syntax.operands)))
            case ListLiteral():
                return replace(syntax, items=tuple(map(self, syntax.items)))
            case Subscript():
                indices = tuple(None if index is None else self(index) for index in syntax.indices)
                return replace(syntax, target=self(syntax.target), indices=indices)
            case Call():
                bound_variables = self.bound_variables | _find_bound_variables(syntax)
                evaluator = replace(self, bound_variables=bound_variables)
                keywords = tuple((key, evaluator(argument)) for key, argument in syntax.keywords)
                return replace(syntax, arguments=tuple(map(evaluator, syntax.arguments)), keywords=keywords)
        return syntax

    def _get_plates(self, syntax: Syntax) -> Plates:
        return self.fitted_values.get_plates(syntax, self.columns_first)

    def filter_changed_plates(self, plates: Sequence[Plate]) -> list[Plate]:
        return [plate for plate in (p.row_plate or p for p in plates) if plate in self.changed_plates]

    def _iter_coupled_plates(self, syntax: Syntax, value: Value | None) -> Iterator[Plate]:
        """Yield the plates along which an element of `syntax` depends on other elements."""
        if value:
            yield from (plate for plate in value.plates if plate.row_plate)
        if isinstance(syntax, Subscript):
            indexed_plates = self.fitted_values.list_indexed_plates(syntax, self.columns_first)
            yield from (plate for plate in indexed_plates if plate not in self.shared_plates)
            return
        operand_plates = [plate for operand in get_children(syntax) for plate in self._get_plates(operand)]
        yield from (p for p in operand_plates if p.row_plate or (value and p not in value.plates))
        if not isinstance(syntax, Call) or syntax.function.name == "labels":
            return
        name, keywords = syntax.function.name, {key.name: operand for key, operand in syntax.keywords}
        plate_arguments = [keywords[key] for key in ("over", "plate") if key in keywords]
        if name in OVER_ARGUMENT_INDEX:
            plate_arguments += syntax.arguments[OVER_ARGUMENT_INDEX[name] :]
        elif name in BUILTINS and name != "is_missing" and (argument_slice := BUILTINS[name].plate_arguments):
            plate_arguments += syntax.arguments[argument_slice]
        plates = self.fitted_values.scope.plates
        yield from filter(None, (plates.get(x.name) for x in plate_arguments if isinstance(x, Name)))
        takes_plates = name in BUILTINS and BUILTINS[name].plate_arguments
        couples_all = name in PLATE_PRESERVING_FUNCTIONS or "within" in keywords or not value
        if takes_plates and not plate_arguments and couples_all:
            yield from operand_plates
        if name == "interp":
            grid_arguments = [*syntax.arguments[1:], *(keywords[key] for key in keywords if key != "x")]
            yield from set.intersection(*(set(self._get_plates(operand)) for operand in grid_arguments))


def _find_bound_variables(call: Call) -> set[str]:
    if call.function.name != "integrate":
        return set()
    arguments = [*call.arguments[1:2], *(argument for key, argument in call.keywords if key.name == "u")]
    return {argument.name for argument in arguments if isinstance(argument, Name)}
