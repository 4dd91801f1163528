"""Implements the matrix and kernel built-ins. A matrix is indexed by a plate and its column plate."""

import math
from collections.abc import Callable

from pgmcli.errors import InputError, Location
from pgmcli.expr.graph import Expr
from pgmcli.expr.linalg.structure import identity, mark_semidefinite, matmul, matvec
from pgmcli.expr.ops.arithmetic import and_all, exp, is_finite, square, where
from pgmcli.expr.ops.indexing import reduce_all, rename_axis
from pgmcli.expr.ops.transcendental import sin
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.frontend.lowering.registry import Builtin, bind_arguments
from pgmcli.model.plates import Plate, Plates, find_square_plates, format_plates, merge_plates
from pgmcli.model.provenance import ErrorLocator
from pgmcli.model.values import Numeric
from pgmcli.spec.expression.ast import Call, Syntax


def lower_matmul(matrix: Numeric, operand: Numeric, location: Location) -> Numeric:
    """Return `matrix @ operand`, where `operand` is a vector or a square matrix."""
    shared_plates = [plate for plate in find_square_plates(matrix.plates) if plate in operand.plates]
    if len(shared_plates) != 1:
        detail = f"are indexed by {format_plates(matrix.plates)} and by {format_plates(operand.plates)}"
        message = f"`@` takes a square matrix and a value on its plate, but the operands {detail}"
        hint = "for any other product, multiply and sum, as in `sum(a * b, plate)`"
        raise InputError(message, location, hint)
    (plate,) = shared_plates
    plates, axes = merge_plates(matrix.plates, operand.plates), (plate.axis, plate.column_plate.axis)
    if plate.column_plate in operand.plates:
        return Numeric(matmul(matrix.expr, operand.expr, *axes), plates)
    vector_plates = tuple(p for p in plates if p is not plate.column_plate)
    return Numeric(matvec(matrix.expr, operand.expr, *axes), vector_plates)


def _lower_non_matrix(lowering: Lowering, call: Call, syntax: Syntax) -> Numeric:
    value = lowering.lower_numeric(syntax)
    if find_square_plates(value.plates):
        detail = f"cannot be a matrix, but is indexed by {format_plates(value.plates)}"
        raise InputError(f"the argument of `{call.function.name}` {detail}", syntax.location)
    return value


def _infer_vector_plate(plates: Plates, call: Call, hint: str) -> Plate:
    """Return the vector's plate among `plates`, treating table plates as batch dimensions."""
    candidates = [plate for plate in plates if len(plates) == 1 or not plate.table]
    if len(candidates) != 1:
        detail = f"its argument is indexed by {format_plates(plates)}"
        message = f"`{call.function.name}` requires a vector on one plate, but {detail}"
        raise InputError(message, call.location, hint)
    return candidates[0]


def _make_square_value(expr: Expr, plate: Plate, *operands: Numeric) -> Numeric:
    batch_plates = (p for operand in operands for p in operand.plates if p is not plate)
    return Numeric(expr, merge_plates(batch_plates, (plate, plate.column_plate)))


def _transpose_vector(vector: Expr, plate: Plate) -> Expr:
    return rename_axis(vector, plate.axis, plate.column_plate.axis)


def _reject_where(lowering: Lowering, mask: Expr, value: Expr, message: str, location: Location) -> None:
    locator = ErrorLocator(lowering.scope)
    invalid_mask = and_all([mask, *lowering.guards])
    if invalid_mask.is_fixed and (element := locator.find_first(invalid_mask, value)):
        message += f", but is {locator.evaluate_at(value, element):.7g}"
        raise locator.make_error(message, element, location, value)


def _lower_diag(lowering: Lowering, call: Call) -> Numeric:
    args = bind_arguments(call, ("v",), ("plate",))
    diagonal = _lower_non_matrix(lowering, call, args["v"])
    if "plate" in args:
        plate = lowering.scope.resolve_plate(args["plate"])
    else:
        plate = _infer_vector_plate(diagonal.plates, call, "name the plate, as in `diag(s, plate)`")
    matrix = where(identity(plate.axis, plate.column_plate.axis), diagonal.expr, 0)
    return _make_square_value(matrix, plate, diagonal)


def _lower_outer(lowering: Lowering, call: Call) -> Numeric:
    args = bind_arguments(call, ("u", "v"))
    u, v = (_lower_non_matrix(lowering, call, args[name]) for name in "uv")
    shared_plates = tuple(plate for plate in u.plates if plate in v.plates)
    if not shared_plates:
        detail = f"they are indexed by {format_plates(u.plates)} and by {format_plates(v.plates)}"
        message = f"`outer` takes two vectors on the same plate, but {detail}"
        raise InputError(message, call.location, "write `u * v`")
    plate = _infer_vector_plate(shared_plates, call, "")
    return _make_square_value(u.expr * _transpose_vector(v.expr, plate), plate, u, v)


def _lower_covariance(lowering: Lowering, call: Call) -> Numeric:
    args = bind_arguments(call, ("sd", "corr"))
    sd, corr = _lower_non_matrix(lowering, call, args["sd"]), lowering.lower_numeric(args["corr"])
    if len(find_square_plates(corr.plates)) != 1:
        message = f"`corr` must be a square matrix, but is indexed by {format_plates(corr.plates)}"
        hint = "use a node with `lkj`, or write `stack([[1, rho], [rho, 1]], plate, plate)`"
        raise InputError(message, args["corr"].location, hint)
    (plate,) = find_square_plates(corr.plates)
    message = "`sd` of `covariance` must be non-negative"
    _reject_where(lowering, sd.expr < 0, sd.expr, message, args["sd"].location)
    scales = where(sd.expr >= 0, sd.expr, math.nan)
    corr_rows = Numeric(corr.expr, tuple(p for p in corr.plates if p is not plate.column_plate))
    return _make_square_value(scales * _transpose_vector(scales, plate) * corr.expr, plate, sd, corr_rows)


def _make_kernel_builtin(formula: Callable[..., Expr], *parameters: str) -> Builtin:
    """Make a kernel built-in that computes `formula(distance, *parameters)`."""

    def lower_call(lowering: Lowering, call: Call) -> Numeric:
        name, args = call.function.name, bind_arguments(call, ("x", *parameters))
        x = _lower_non_matrix(lowering, call, args["x"])
        if len(x.plates) != 1:
            detail = f"must be indexed by one plate, but is indexed by {format_plates(x.plates)}"
            hint = f"for several coordinates, multiply kernels: `{name}(x, ...) * {name}(y, ...)`"
            raise InputError(f"`x` of `{name}` {detail}", args["x"].location, hint if x.plates else "")
        (plate,) = x.plates
        scales = [_lower_non_matrix(lowering, call, args[parameter]) for parameter in parameters]
        for parameter, scale in zip(parameters, scales, strict=True):
            subject, location = f"`{parameter}` of `{name}`", args[parameter].location
            if plate in scale.plates:
                raise InputError(f"{subject} cannot vary along `{plate.name}`, the plate of `x`", location)
            _reject_where(lowering, scale.expr <= 0, scale.expr, f"{subject} must be positive", location)
        positive_scales = (where(scale.expr > 0, scale.expr, math.nan) for scale in scales)
        matrix = formula(abs(x.expr - _transpose_vector(x.expr, plate)), *positive_scales)
        is_valid = and_all([reduce_all(is_finite(x.expr), [plate.axis]), *(s.expr > 0 for s in scales)])
        matrix = mark_semidefinite(matrix, is_valid, plate.axis, plate.column_plate.axis)
        return _make_square_value(matrix, plate, *scales)

    return Builtin(lower_call)


def _make_matern_builtin(order: int, polynomial: Callable[[Expr], Expr | float]) -> Builtin:
    def compute_kernel(distance: Expr, length: Expr) -> Expr:
        scaled_distance = distance * (math.sqrt(order) / length)
        return polynomial(scaled_distance) * exp(-scaled_distance)

    return _make_kernel_builtin(compute_kernel, "length")


def _compute_periodic_kernel(distance: Expr, length: Expr, period: Expr) -> Expr:
    return exp(square(sin(distance * (math.pi / period))) * (-2 / square(length)))


MATRIX_BUILTINS: dict[str, Builtin] = {
    "diag": Builtin(_lower_diag, slice(1, None)),
    "outer": Builtin(_lower_outer),
    "covariance": Builtin(_lower_covariance),
    "rbf": _make_kernel_builtin(lambda r, length: exp(square(r) * (-0.5 / square(length))), "length"),
    "matern12": _make_matern_builtin(1, lambda r: 1),
    "matern32": _make_matern_builtin(3, lambda r: 1 + r),
    "matern52": _make_matern_builtin(5, lambda r: 1 + r + square(r) * (1 / 3)),
    "periodic": _make_kernel_builtin(_compute_periodic_kernel, "length", "period"),
}
