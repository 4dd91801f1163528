"""Integrates out autoregressive normal unknowns by a Kalman filter, and samples them by a smoother.

The filter state is the last few elements, as a triangular set of residual terms. Each step adds its own terms
and integrates out the oldest elements, by the same conditioning as any other unknown (Carter and Kohn 1994).
"""

from collections.abc import Sequence
from functools import partial

from pgmcli.expr.analysis.affine import AffineForm, AffineTerm
from pgmcli.expr.graph import Expr, iota, make_input, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.scan import scan
from pgmcli.rewrite.factor_graph import Factor
from pgmcli.rewrite.gaussian.conditioning import AffineResidual, NormalConditional, condition_term
from pgmcli.rewrite.gaussian.residuals import GaussianSplit, ResidualTerm
from pgmcli.rewrite.lags import ScanOrder
from pgmcli.rewrite.step import NoiseSampler, NotApplicable, draw_normal

MAX_STATE_SIZE = 12


def filter_chain(
    split: GaussianSplit, forms: Sequence[AffineForm], scan_order: ScanOrder, unknowns: list[Expr]
) -> tuple[dict[Expr, Expr], dict[Expr, NoiseSampler]]:
    """Replace `split.terms` by their marginal. Return `unknowns` in terms of noise, and its samplers."""
    chain = _KalmanFilter(split, forms, scan_order, unknowns)
    state_size = len(chain.window)
    initial_state = [value for i in range(state_size) for value in (1, 0, *[0] * (state_size - i - 1))]
    filter_state = scan(chain.axis, initial_state, chain.advance_state)
    conditionals = chain.condition_slots(filter_state)
    axes = unknowns[0].axes
    marginals = conditionals[-1].marginals
    split.terms = [ResidualTerm(marginal.form.expr, marginal.variance, axes) for marginal in marginals]
    split.other_factors += [Factor(conditional.log_jacobian, axes) for conditional in conditionals]
    noises = [make_input("noise", axes) for _ in conditionals]
    sample_backward = partial(chain.sample_backward, conditionals, noises)
    next_values = scan(chain.axis, [0] * state_size, lambda *x: sample_backward(x)[:state_size], reverse=True)
    current_values = map(scan_order.order_by_row, sample_backward(next_values)[-len(unknowns) :])
    return dict(zip(reversed(unknowns), current_values, strict=True)), dict.fromkeys(noises, draw_normal)


class _KalmanFilter:
    def __init__(
        self, split: GaussianSplit, forms: Sequence[AffineForm], scan_order: ScanOrder, unknowns: list[Expr]
    ) -> None:
        terms = [term for form in forms for term in form.weights]
        lags = {term: lag for term in terms if (lag := scan_order.compute_lag(term.access)) is not None}
        if any(term not in lags for term in terms):
            raise NotApplicable("its elements do not form a single chain")
        max_lag = max(lags.values())
        if (state_size := max_lag * len(unknowns)) > MAX_STATE_SIZE:
            raise NotApplicable(f"its Kalman state size {state_size} exceeds the limit of {MAX_STATE_SIZE}")
        # Each unknown at each lag, in elimination order: oldest first, then children first.
        keys = [(unknown, lag) for lag in range(max_lag, -1, -1) for unknown in reversed(unknowns)]
        slots = {key: AffineTerm.from_unknown(make_input("slot")) for key in keys}
        self.axis, self.slots, self.unknown_count = scan_order.axis, list(slots.values()), len(unknowns)
        self.window = self.slots[: -self.unknown_count]  # the slots that each step receives from the previous
        self.residuals: list[AffineResidual] = []
        for residual, form in zip(split.terms, forms, strict=True):
            if residual.is_censored or set(residual.axes) != set(unknowns[0].axes):
                raise NotApplicable("its children are censored, or indexed by other plates")
            slot_form = AffineForm({}, form.offset)
            for term, weight in form.weights.items():
                slot = slots[term.unknown, lags[term]]
                slot_form = slot_form.add_form(AffineForm({slot: weight}, to_expr(0)))
            slot_form = slot_form.map_coefficients(scan_order.order_by_step)
            variance = scan_order.order_by_step(split.add_normaliser(residual).variance)
            self.residuals.append(AffineResidual(slot_form, variance))

    def condition_slots(self, state: Sequence[Expr]) -> list[NormalConditional]:
        """Return the conditional of each slot, given the later slots and the data in `state`."""
        values, residuals = iter(state), []
        for i, slot in enumerate(self.window):
            variance, offset = next(values), next(values)
            weights = {slot: to_expr(1)} | {later_slot: next(values) for later_slot in self.window[i + 1 :]}
            residuals.append(AffineResidual(AffineForm(weights, offset), variance))
        residuals += self.residuals
        conditionals: list[NormalConditional] = []
        for slot in self.slots:
            conditionals.append(condition_term(slot, residuals))
            residuals = conditionals[-1].marginals
        return conditionals

    def advance_state(self, *state: Expr) -> list[Expr]:
        next_state = []
        for i, conditional in list(enumerate(self.condition_slots(state)))[self.unknown_count :]:
            weights = (-conditional.mean.weights.get(slot, to_expr(0)) for slot in self.slots[i + 1 :])
            next_state += [conditional.variance, -conditional.mean.offset, *weights]
        return next_state

    def sample_backward(
        self, conditionals: Sequence[NormalConditional], noises: Sequence[Expr], next_values: Sequence[Expr]
    ) -> list[Expr]:
        """Return a value per slot. Except at the last step, all but the oldest come from `next_values`."""
        is_last_step = iota(self.axis) >= self.axis.size - 1
        values: dict[AffineTerm, Expr] = {}
        for i in reversed(range(len(self.slots))):
            mean = conditionals[i].mean
            value = mean.offset + ops.add_all(weight * values[slot] for slot, weight in mean.weights.items())
            value += ops.sqrt(conditionals[i].variance) * noises[i]
            if i >= self.unknown_count:
                value = ops.where(is_last_step, value, next_values[i - self.unknown_count])
            values[self.slots[i]] = value
        return [values[slot] for slot in self.slots]
