"""Arithmetic, comparison and selection operations. A condition has the value 1 or 0."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce

import numpy as np

from pgmcli.expr.graph import Expr, Operand, to_expr, toposort
from pgmcli.expr.ops.elementwise import (
    MAX_FLOAT,
    MIN_FLOAT,
    Expansion,
    Function,
    Instructions,
    Operation,
    PartialsRule,
    Range,
    RangeRule,
    Routine,
    ScalarCall,
    define_binary,
    define_monotone,
    define_unary,
    make_monotone_rule,
)

BOOLEAN_RANGE = Range(0, 1)
POSITIVE_RANGE = Range(MIN_FLOAT, MAX_FLOAT)
UNIT_RANGE = Range(MIN_FLOAT, math.nextafter(1, 0))  # open at both ends


def _define_arithmetic(
    name: str, opcode: str, partials: PartialsRule, range_rule: RangeRule, simplify: Function
) -> Operation:
    lowering = Instructions(f"{{r}} = {opcode} contract {{v}} {{0}}, {{1}}")
    return Operation(name, getattr(np, name), partials, lowering, range_rule, simplify)


def _lower_intrinsic(name: str) -> Instructions:
    return Instructions(f"{{r}} = call {{v}} @llvm.{name}.{{s}}({{v}} {{0}})")


def _lower_condition(instructions: str) -> Instructions:
    return Instructions(f"{instructions}; {{r}} = select {{b}} {{r}}.c, {{v}} {{one}}, {{v}} zeroinitializer")


def _define_comparison(name: str, predicate: str, range_rule: RangeRule) -> Operation:
    lowering = _lower_condition(f"{{r}}.c = fcmp {predicate} {{v}} {{0}}, {{1}}")
    return Operation(name, getattr(np, name), None, lowering, range_rule)


def _define_connective(opcode: str, range_rule: RangeRule, absorbing_value: bool) -> Operation:
    operand_tests = "{r}.a = fcmp une {v} {0}, zeroinitializer; {r}.b = fcmp une {v} {1}, zeroinitializer"
    lowering = _lower_condition(f"{operand_tests}; {{r}}.c = {opcode} {{b}} {{r}}.a, {{r}}.b")
    simplify = partial(_simplify_connective, absorbing_value=absorbing_value)
    return Operation(opcode, getattr(np, f"logical_{opcode}"), None, lowering, range_rule, simplify)


def _define_min_max(name: str, predicate: str, partials: PartialsRule, identity: float) -> Operation:
    """Define a minimum or maximum that, unlike the CPU instruction, propagates NaN from either operand."""
    lowering = Instructions(
        f"{{r}}.c = fcmp {predicate} {{v}} {{0}}, {{1}};"
        "{r}.e = select {b} {r}.c, {v} {0}, {v} {1};"
        "{r}.n = fcmp uno {v} {0}, {0}; {r} = select {b} {r}.n, {v} {0}, {v} {r}.e"
    )

    def simplify(a: Expr, b: Expr) -> Expr | None:
        return a if b.literal == identity or a is b else b if a.literal == identity else None

    def compute_range(a: Range, b: Range) -> Range:
        return Range(*map(min if identity > 0 else max, a, b, strict=True))

    return define_binary(name, getattr(np, name), partials, lowering, compute_range, simplify)


def _compute_corner_range(function: Callable[[float, float], float], a: Range, b: Range) -> Range | None:
    if max(map(abs, (*a, *b))) > MAX_FLOAT:
        return None
    corner_values = [min(max(function(x, y), -MAX_FLOAT), MAX_FLOAT) for x in a for y in b]
    return Range(min(corner_values), max(corner_values))


def _compute_product_range(function: Callable[[float, float], float], a: Range, b: Range) -> Range | None:
    bounds = _compute_corner_range(function, a, b)
    if bounds and a.low > 0 and b.low > 0:
        return Range(max(bounds.low, MIN_FLOAT), max(bounds.high, MIN_FLOAT))
    return bounds


def compute_abs_range(x: Range) -> Range:
    return Range(max(x.low, -x.high, 0), max(x.high, -x.low))


def _make_boolean_range(is_always_true: bool, is_always_false: bool) -> Range:
    return Range(1, 1) if is_always_true else Range(0, 0) if is_always_false else BOOLEAN_RANGE


def _compute_equal_range(a: Range, b: Range) -> Range:
    return _make_boolean_range(a.low == a.high == b.low == b.high, a.high < b.low or b.high < a.low)


def _compute_and_range(*ranges: Range) -> Range:
    return _make_boolean_range(all(x.low > 0 for x in ranges), Range(0, 0) in ranges)


def _compute_or_range(*ranges: Range) -> Range:
    return _make_boolean_range(any(x.low > 0 for x in ranges), set(ranges) == {Range(0, 0)})


def _compute_where_range(condition: Range, a: Range, b: Range) -> Range:
    if condition.low > 0 or condition == (0, 0):
        return a if condition.low else b
    return Range(min(a.low, b.low), max(a.high, b.high))


def _simplify_add(a: Expr, b: Expr) -> Expr | None:
    if a.literal == 0 or b.literal == 0:
        return b if a.literal == 0 else a
    return a - b.args[0] if b.op is negative else None


def _simplify_subtract(a: Expr, b: Expr) -> Expr | None:
    if a.literal == 0 or b.literal == 0:
        return -b if a.literal == 0 else a
    if a.literal == 1 and b.op is sigmoid:
        return sigmoid(-b.args[0])  # preserves precision for a probability near 1
    return a + b.args[0] if b.op is negative else None


def _simplify_multiply(a: Expr, b: Expr) -> Expr | None:
    if b.literal is not None:
        return b * a
    if a.literal in (1, -1):
        return b if a.literal == 1 else -b
    return square(a) if a is b else None


def _simplify_mul_no_nan(a: Expr, b: Expr) -> Operand | None:
    if a.literal == 0:
        return 0
    return a * b if a.literal or math.isfinite(b.literal or math.nan) else None


def _simplify_power(x: Expr, exponent: Expr) -> Operand | None:
    n = exponent.literal
    if n is None or n not in (0, 0.5, 1, 1.5, 2, 3, 4, -0.5, -1, -1.5, -2, -3, -4):
        return None
    if n <= 0:
        return 1 / x**-n if n else 1
    return {0.5: sqrt(x), 1: x, 1.5: x * sqrt(x), 2: square(x), 3: x * square(x), 4: square(square(x))}[n]


def _simplify_where(condition: Expr, a: Expr, b: Expr) -> Expr | None:
    if condition.literal is not None:
        return a if condition.literal else b
    return a if a is b else None


def is_condition(x: Expr) -> bool:
    return x.op in (less, less_equal, equal, not_equal, logical_and, logical_or)


def _simplify_connective(a: Expr, b: Expr, absorbing_value: bool) -> Operand | None:
    if a.literal is not None:
        a, b = b, a
    if b.literal is not None and bool(b.literal) == absorbing_value:
        return float(absorbing_value)
    return a if (b.literal is not None or a is b) and is_condition(a) else None


def _simplify_log(x: Expr) -> Expr | None:
    """Cancel `log` against the transform `x` of a constrained node, which can underflow in the tails."""
    if x.op is exp:
        return x.args[0]
    if x.op is sigmoid:
        return -softplus(-x.args[0])
    return 0.5 * log(x.args[0]) if x.op is sqrt else None


def _simplify_log1p(x: Expr) -> Expr | None:
    return log(1 + x) if x.op is negative and x.args[0].op is sigmoid else None


def _expand_logaddexp(a: Expr, b: Expr) -> Expr:
    return maximum(a, b) + log1p(exp(where(equal(a, b), 0, -abs(a - b))))


def _expand_sigmoid(x: Expr) -> Expr:
    exp_neg_abs = exp(-abs(x))
    return where(x < 0, exp_neg_abs, 1) / (1 + exp_neg_abs)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def _compute_softmax_weight(log_term: Expr, log_sum: Expr) -> Expr:
    return where(equal(log_term, -math.inf), 0, exp(log_term - log_sum))


_add_rule = partial(_compute_corner_range, operator.add)
_subtract_rule = partial(_compute_corner_range, operator.sub)
_product_rule = partial(_compute_product_range, operator.mul)

add = _define_arithmetic("add", "fadd", lambda r, a, b: (1, 1), _add_rule, _simplify_add)
subtract = _define_arithmetic("subtract", "fsub", lambda r, a, b: (1, -1), _subtract_rule, _simplify_subtract)
multiply = _define_arithmetic("multiply", "fmul", lambda r, a, b: (b, a), _product_rule, _simplify_multiply)
divide = _define_arithmetic(
    "divide",
    "fdiv",
    lambda r, a, b: (1 / b, -(r * (1 / b))),
    lambda a, b: _compute_product_range(operator.truediv, a, b) if b.low > 0 or b.high < 0 else None,
    lambda a, b: a if b.literal == 1 else None,
)
negative: Operation = Operation(
    "negative",
    np.negative,
    lambda r, x: (-1,),
    Instructions("{r} = fneg {v} {0}"),
    lambda x: Range(-x.high, -x.low),
    lambda x: x.args[0] if x.op is negative else None,
)
absolute = define_unary("abs", np.abs, lambda r, x: (sign(x),), _lower_intrinsic("fabs"), compute_abs_range)
square: Operation = Operation(
    "square",
    np.square,
    lambda r, x: (2 * x,),
    Instructions("{r} = fmul contract {v} {0}, {0}"),
    lambda x: _product_rule(compute_abs_range(x), compute_abs_range(x)),
    lambda x: square(x.args[0]) if x.op in (negative, absolute) else None,
)
sqrt: Operation = define_monotone(
    "sqrt", np.sqrt, lambda r, x: (0.5 / r,), _lower_intrinsic("sqrt"), domain=Range(0, MAX_FLOAT)
)
power: Operation = Operation(
    "power",
    np.power,
    lambda r, x, n: (mul_no_nan(n, x ** (n - 1)), mul_no_nan(r, log(x))),
    ScalarCall("libm", "pow"),
    lambda x, n: POSITIVE_RANGE if x.low > 0 and _compute_corner_range(operator.mul, x, n) else None,
    _simplify_power,
)
floor: Operation = define_monotone("floor", np.floor, None, _lower_intrinsic("floor"))
sign: Operation = define_monotone(
    "sign", np.sign, None, Expansion(lambda x: where(x > 0, 1, where(x < 0, -1, x)))
)
remainder: Operation = Operation(
    "remainder",
    lambda a, b: a - b * np.floor(a / b),
    lambda r, a, b: (1, -floor(a / b)),
    Expansion(lambda a, b: a - b * floor(a / b)),
)
minimum = _define_min_max("minimum", "olt", lambda r, a, b: (a < b, b <= a), identity=math.inf)
maximum = _define_min_max("maximum", "ogt", lambda r, a, b: (a > b, b >= a), identity=-math.inf)
# A product that is 0 wherever its first factor is 0, even if the second is infinite or NaN.
mul_no_nan: Operation = Operation(
    "mul_no_nan",
    lambda a, b: np.where(a == 0, 0.0, a * b),
    lambda r, a, b: (b, a),
    Expansion(lambda a, b: where(a, a * b, 0)),
    _product_rule,
    _simplify_mul_no_nan,
)

less = _define_comparison("less", "olt", lambda a, b: _make_boolean_range(a.high < b.low, a.low >= b.high))
less_equal = _define_comparison(
    "less_equal", "ole", lambda a, b: _make_boolean_range(a.high <= b.low, a.low > b.high)
)
equal = _define_comparison("equal", "oeq", _compute_equal_range)
not_equal = _define_comparison(
    "not_equal", "une", lambda a, b: Range(*sorted(1 - bound for bound in _compute_equal_range(a, b)))
)
logical_and = _define_connective("and", _compute_and_range, absorbing_value=False)
logical_or = _define_connective("or", _compute_or_range, absorbing_value=True)
_select = Instructions("{r}.c = fcmp une {v} {0}, zeroinitializer; {r} = select {b} {r}.c, {v} {1}, {v} {2}")
# `where` has no partials, because the reverse sweep routes the adjoint to the selected branch.
where: Operation = Operation("where", np.where, None, _select, _compute_where_range, _simplify_where)

exp: Operation = define_monotone("exp", np.exp, lambda r, x: (r,), Routine("exp"), image=POSITIVE_RANGE)
_log_rule = make_monotone_rule(np.log, POSITIVE_RANGE)
log: Operation = define_unary("log", np.log, lambda r, x: (1 / x,), Routine("log"), _log_rule, _simplify_log)
_log1p_rule = make_monotone_rule(np.log1p, Range(math.nextafter(-1, 0), MAX_FLOAT))
log1p: Operation = define_unary(
    "log1p", np.log1p, lambda r, x: (1 / (1 + x),), Routine("log1p"), _log1p_rule, _simplify_log1p
)
sigmoid: Operation = define_monotone(
    "sigmoid", _sigmoid, lambda r, x: (r * sigmoid(-x),), Expansion(_expand_sigmoid), image=UNIT_RANGE
)
softplus: Operation = define_monotone(
    "softplus",
    lambda x: np.logaddexp(x, 0),
    lambda r, x: (sigmoid(x),),
    Expansion(lambda x: maximum(x, 0) + log1p(exp(-abs(x)))),
    image=POSITIVE_RANGE,
)
logaddexp: Operation = define_binary(
    "logaddexp",
    np.logaddexp,
    lambda r, a, b: (_compute_softmax_weight(a, r), _compute_softmax_weight(b, r)),
    Expansion(_expand_logaddexp),
    lambda a, b: _compute_corner_range(lambda x, y: float(np.logaddexp(x, y)), a, b),
    lambda a, b: b if a.literal == -math.inf else a if b.literal == -math.inf else None,
)


def add_all(terms: Iterable[Operand]) -> Expr:
    return reduce(add, terms, to_expr(0))


def and_all(conditions: Iterable[Expr]) -> Expr:
    return reduce(logical_and, conditions, to_expr(1))


def split_conjuncts(condition: Expr) -> list[Expr]:
    nodes = toposort([condition], lambda node: node.op is logical_and)
    return [node for node in nodes if node.op is not logical_and]


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def mask_log_prob(condition: Expr, log_density: Operand) -> Expr:
    """Return `log_density` where `condition` is true, and -inf elsewhere."""
    return where(condition, log_density, -math.inf)
