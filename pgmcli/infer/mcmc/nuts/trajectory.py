"""The no-U-turn sampler (Hoffman and Gelman 2014), with multinomial sampling (Betancourt 2017).

It is written in the compiled subset of Python. Each chain is a state machine that requests one gradient at a
time, so one kernel call serves a group of chains at any positions in their trajectories.
"""

import math
from dataclasses import dataclass

import numpy as np

from pgmcli.infer.mcmc.nuts.metric import Metric, apply_covariance, draw_momentum
from pgmcli.native.python_subset.types import Floats, ForeignFunction, Ints, simd_range
from pgmcli.native.python_subset.xoshiro import draw_normal, draw_uniform

MAX_TREE_DEPTH = 10
MAX_ENERGY_ERROR = 1000.0  # a larger error is a divergence
STEP_SIZE_JITTER = 0.1  # avoids periodic trajectories
POSITION, MOMENTUM, GRADIENT, VELOCITY, ACCELERATION = range(5)  # the rows of a trajectory endpoint
STATS_WIDTH = 6
ENERGY, STEP_SIZE, STEP_COUNT, ACCEPTANCE_RATE, DIVERGING, REACHED_MAX_DEPTH = range(STATS_WIDTH)


@dataclass
class NutsChain:
    metric: Metric
    rng_state: Ints
    state: Floats  # the current draw: its position, its gradient and its log density
    proposal: Floats  # the draw from the subtree under construction, in the same layout
    active_end: Floats  # the endpoint that is being integrated
    fixed_end: Floats
    # Positions and momenta at both ends of each complete subtree, largest first.
    subtree_starts: Floats
    subtree_ends: Floats
    divergence_sums: Floats  # by coordinate: the sum of the positions of divergent transitions
    draws: Floats  # per stored draw: a prefix of `state`, then the log density
    stats: Floats  # `STATS_WIDTH` values per stored draw; flags include the preceding thinned draws
    row_width: int = 0  # of `draws`
    requested_draws: int = 0
    extra_draws: int = 0  # allowed while other chains are unfinished
    thin: int = 1
    draw_count: int = 0
    max_depth: int = MAX_TREE_DEPTH
    step_size: float = 0.1
    target_acceptance: float = 0.0  # 0 once the step size is fixed
    is_stationary: bool = False  # whether burn-in has ended
    reversal_count: int = 0  # sign changes of the step size update
    is_step_increasing: bool = True
    leapfrog_count: int = 0
    divergence_count: int = 0
    boundary_count: int = 0
    # The current trajectory.
    point_count: int = 0  # 0 between trajectories
    signed_step: float = 0.0  # negative when integrating backwards
    initial_energy: float = 0.0
    state_energy: float = 0.0
    proposal_energy: float = 0.0
    log_weight: float = 0.0
    proposal_log_weight: float = 0.0
    acceptance_sum: float = 0.0  # over the trajectory's points
    is_stable: bool = True  # whether the last step's kinetic energy was below the divergence threshold


@dataclass
class ChainGroup:
    chains: list[NutsChain]
    kernel: ForeignFunction
    table_address: int
    points: Floats
    results: Floats


def create_chain(metric: Metric, rng_state: Ints) -> NutsChain:
    dimensions = len(metric.scales)
    state, proposal = np.zeros((2, 2 * dimensions + 1))
    active_end, fixed_end = np.zeros((2, 5 * dimensions))
    starts, ends = np.zeros((2, 2 * dimensions * (MAX_TREE_DEPTH + 1)))
    outputs = np.zeros(dimensions), np.zeros(0), np.zeros(0)  # divergence sums, draws and statistics
    return NutsChain(metric, rng_state, state, proposal, active_end, fixed_end, starts, ends, *outputs)


def run_group(group: ChainGroup, workspace: int, max_calls: int) -> bool:
    """Call the kernel up to `max_calls` times. Return whether every chain has its requested draws."""
    dimensions = len(group.chains[0].metric.scales)
    for _ in range(max_calls):
        lane, is_done = 0, True
        for index in range(len(group.chains)):
            is_done = is_done and group.chains[index].draw_count >= group.chains[index].requested_draws
        if is_done:
            return True
        for index in range(len(group.chains)):
            chain = group.chains[index]
            if chain.draw_count < chain.requested_draws + chain.extra_draws:
                _start_leapfrog(chain)
                position = _get_row(chain.active_end, POSITION, dimensions)
                _copy_vector(position, _get_row(group.points, lane, dimensions))
                lane += 1
        group.kernel(group.table_address, group.points, group.results, workspace, lane)
        lane = 0
        for index in range(len(group.chains)):
            chain = group.chains[index]
            if chain.draw_count < chain.requested_draws + chain.extra_draws:
                _finish_leapfrog(chain, _get_row(group.results, lane, dimensions + 1))
                lane += 1
    return False


def _start_trajectory(chain: NutsChain) -> None:
    dimensions, active_end = len(chain.metric.scales), chain.active_end
    _copy_vector(_get_row(chain.state, 0, dimensions), _get_row(active_end, POSITION, dimensions))
    _copy_vector(_get_row(chain.state, 1, dimensions), _get_row(active_end, GRADIENT, dimensions))
    momentum = _get_row(active_end, MOMENTUM, dimensions)
    for index in range(dimensions):
        momentum[index] = draw_normal(chain.rng_state)
    draw_momentum(chain.metric, momentum)
    apply_covariance(chain.metric, momentum, _get_row(active_end, VELOCITY, dimensions))
    gradient = _get_row(active_end, GRADIENT, dimensions)
    apply_covariance(chain.metric, gradient, _get_row(active_end, ACCELERATION, dimensions))
    _copy_vector(active_end, chain.fixed_end)
    chain.initial_energy = _update_momentum(active_end, 0.0) - chain.state[2 * dimensions]
    chain.state_energy = chain.initial_energy
    chain.signed_step = chain.step_size * (1 + STEP_SIZE_JITTER * (2 * draw_uniform(chain.rng_state) - 1))
    chain.point_count, chain.log_weight, chain.acceptance_sum = 1, 0.0, 0.0


def _start_leapfrog(chain: NutsChain) -> None:
    """Run the part of a leapfrog step that precedes the gradient evaluation."""
    dimensions, active_end, fixed_end = len(chain.metric.scales), chain.active_end, chain.fixed_end
    if chain.point_count == 0:
        _start_trajectory(chain)
    if _count_set_bits(chain.point_count) == 1:  # a new doubling starts
        if draw_uniform(chain.rng_state) < 0.5:
            chain.signed_step = -chain.signed_step
            for index in simd_range(len(active_end)):
                swap_value = active_end[index]
                active_end[index] = fixed_end[index]
                fixed_end[index] = swap_value
        _copy_vector(fixed_end[: 2 * dimensions], chain.subtree_starts)
        _copy_vector(active_end[: 2 * dimensions], chain.subtree_ends)
        chain.proposal_log_weight = -math.inf
    chain.is_stable = _update_momentum(active_end, chain.signed_step / 2) < MAX_ENERGY_ERROR + 2 * dimensions
    position = _get_row(active_end, POSITION, dimensions)
    velocity, signed_step = _get_row(active_end, VELOCITY, dimensions), chain.signed_step
    for index in simd_range(dimensions):
        position[index] += signed_step * velocity[index]
    chain.leapfrog_count += 1


def _finish_leapfrog(chain: NutsChain, result: Floats) -> None:
    """Complete the leapfrog step, given the log density and gradient in `result`."""
    dimensions, active_end, log_density = len(chain.metric.scales), chain.active_end, result[0]
    _copy_vector(result[1:], _get_row(active_end, GRADIENT, dimensions))
    apply_covariance(chain.metric, result[1:], _get_row(active_end, ACCELERATION, dimensions))
    log_weight = chain.initial_energy - _update_momentum(active_end, chain.signed_step / 2) + log_density
    if not (log_weight > -MAX_ENERGY_ERROR and log_density < math.inf):
        # Zero density after a stable step is a support boundary, which no smaller step size avoids.
        if chain.is_stable and not log_density > -math.inf:
            chain.boundary_count += 1
        else:
            _record_divergence(chain)
        _finish_trajectory(chain)
        return
    # At stationarity the symmetric statistic has the same mean as the Metropolis one, and less variance.
    ratio = math.exp(-abs(log_weight))
    chain.acceptance_sum += 2 * ratio / (1 + ratio) if chain.is_stationary else math.exp(min(log_weight, 0.0))
    chain.proposal_log_weight = _log_add_exp(chain.proposal_log_weight, log_weight)
    if math.log(draw_uniform(chain.rng_state)) < log_weight - chain.proposal_log_weight:
        _copy_vector(_get_row(active_end, POSITION, dimensions), chain.proposal)
        _copy_vector(result[1:], chain.proposal[dimensions:])
        chain.proposal[2 * dimensions] = log_density
        chain.proposal_energy = chain.initial_energy - log_weight
    if _merge_subtrees(chain):
        _finish_trajectory(chain)
    elif chain.point_count + 1 >= 1 << chain.max_depth:
        _set_flag(chain, REACHED_MAX_DEPTH)
        _finish_trajectory(chain)
    else:
        chain.point_count += 1


def _merge_subtrees(chain: NutsChain) -> bool:
    """Merge the subtrees that the new point completes, like binary carries. Return True on a U-turn."""
    width = 2 * len(chain.metric.scales)
    point, stack_top, carry = chain.active_end[:width], _count_set_bits(chain.point_count), 1
    _copy_vector(point, _get_row(chain.subtree_starts, stack_top, width))
    while chain.point_count & carry != 0:
        stack_top -= 1
        if stack_top == 0:  # the new subtree is valid; biased progressive sampling favours it
            if math.log(draw_uniform(chain.rng_state)) < chain.proposal_log_weight - chain.log_weight:
                _copy_vector(chain.proposal, chain.state)
                chain.state_energy = chain.proposal_energy
            chain.log_weight = _log_add_exp(chain.log_weight, chain.proposal_log_weight)
        subtree_start = _get_row(chain.subtree_starts, stack_top, width)
        if _is_u_turn(subtree_start, point, chain.signed_step):
            return True
        # Also test each subtree with the adjacent point of the other, to detect a full period.
        if carry > 1:
            next_start = _get_row(chain.subtree_starts, stack_top + 1, width)
            end, step = _get_row(chain.subtree_ends, stack_top, width), chain.signed_step
            if _is_u_turn(subtree_start, next_start, step) or _is_u_turn(end, point, step):
                return True
        carry *= 2
    _copy_vector(point, _get_row(chain.subtree_ends, stack_top, width))
    return False


def _record_divergence(chain: NutsChain) -> None:
    chain.divergence_count += 1
    _set_flag(chain, DIVERGING)
    for index in range(len(chain.divergence_sums)):
        chain.divergence_sums[index] += chain.state[index]


def _set_flag(chain: NutsChain, column: int) -> None:
    chain.stats[chain.draw_count // chain.thin * STATS_WIDTH + column] = 1.0


def _finish_trajectory(chain: NutsChain) -> None:
    """Record the draw and its statistics, which overwrite those of any preceding thinned draw."""
    stats = _get_row(chain.stats, chain.draw_count // chain.thin, STATS_WIDTH)
    stats[ENERGY] = chain.state_energy
    stats[STEP_SIZE] = abs(chain.signed_step)
    stats[STEP_COUNT] = float(chain.point_count)
    stats[ACCEPTANCE_RATE] = chain.acceptance_sum / chain.point_count
    if chain.target_acceptance > 0:
        _adapt_step_size(chain, stats[ACCEPTANCE_RATE])
    chain.point_count = 0
    chain.draw_count += 1
    if chain.draw_count % chain.thin == 0:
        row = _get_row(chain.draws, chain.draw_count // chain.thin - 1, chain.row_width)
        _copy_vector(chain.state[: chain.row_width - 1], row)
        row[chain.row_width - 1] = chain.state[len(chain.state) - 1]


def _adapt_step_size(chain: NutsChain, acceptance: float) -> None:
    """Adapt the step size by stochastic approximation, with less gain per reversal (Kesten 1958)."""
    is_increasing = acceptance > chain.target_acceptance
    chain.reversal_count += is_increasing != chain.is_step_increasing
    chain.is_step_increasing = is_increasing
    error = acceptance - chain.target_acceptance
    log_change = 0.3 * error / (1 - chain.target_acceptance) / (1 + chain.reversal_count / 2)
    if chain.reversal_count == 0 and acceptance > 0.9 + 0.1 * chain.target_acceptance:
        log_change = 0.7
    chain.step_size *= math.exp(max(log_change, -1.2))


def _update_momentum(endpoint: Floats, time_step: float) -> float:
    """Advance the momentum and velocity of `endpoint` by `time_step`; return the kinetic energy."""
    dimensions = len(endpoint) // 5
    momentum, gradient = _get_row(endpoint, MOMENTUM, dimensions), _get_row(endpoint, GRADIENT, dimensions)
    velocity = _get_row(endpoint, VELOCITY, dimensions)
    acceleration = _get_row(endpoint, ACCELERATION, dimensions)
    twice_energy = 0.0
    for index in simd_range(dimensions):
        momentum[index] += time_step * gradient[index]
        velocity[index] += time_step * acceleration[index]
        twice_energy += momentum[index] * velocity[index]
    return twice_energy / 2


def _is_u_turn(start: Floats, end: Floats, signed_step: float) -> bool:
    dimensions = len(start) // 2
    start_momentum, end_momentum = start[dimensions:], end[dimensions:]
    start_projection, end_projection = 0.0, 0.0
    for index in simd_range(dimensions):
        displacement = end[index] - start[index]
        start_projection += displacement * start_momentum[index]
        end_projection += displacement * end_momentum[index]
    return start_projection * signed_step < 0 or end_projection * signed_step < 0


def _get_row(array: Floats, index: int, width: int) -> Floats:
    return array[index * width : (index + 1) * width]


def _copy_vector(source: Floats, destination: Floats) -> None:
    for index in simd_range(len(source)):
        destination[index] = source[index]


def _count_set_bits(number: int) -> int:
    count = 0
    while number != 0:
        number &= number - 1
        count += 1
    return count


def _log_add_exp(a: float, b: float) -> float:
    return max(a, b) + math.log(1 + math.exp(-abs(a - b)))
