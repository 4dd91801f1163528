"""Defines the permutations of node values that can correspond to a swap of two labels."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pgmcli.distributions import Categorical
from pgmcli.expr.graph import Array, Expr
from pgmcli.model import Node
from pgmcli.model.plates import Plate

PointValues = Mapping[Expr, Array]  # arrays of shape `[point, *axes]`, by node variable


@dataclass(frozen=True)
class Transposition:
    """A move that exchanges two labels of `plate`."""

    plate: Plate
    pair: tuple[int, int]
    indicators: tuple[Expr, ...]  # sampled variables whose values are labels of `plate`

    @property
    def targets(self) -> set[object]:
        return {self.plate}

    def __call__(self, values: PointValues) -> PointValues:
        axis, permutation = self.plate.axis, np.arange(self.plate.size)
        permutation[list(self.pair)] = self.pair[::-1]
        permuted_values = dict(values)
        for variable, x in values.items():
            if axis in variable.axes:
                permuted_values[variable] = x.take(permutation, 1 + variable.axes.index(axis))
        for variable in permuted_values.keys() & self.indicators:
            labels = permuted_values[variable].astype(int)
            permuted_values[variable] = permutation.take(labels, mode="clip").astype(float)
        return permuted_values


@dataclass(frozen=True)
class NodeExchange:
    """A move that exchanges the values of two nodes."""

    left_variable: Expr
    right_variable: Expr

    @property
    def targets(self) -> set[object]:
        return {self.left_variable, self.right_variable}

    def __call__(self, values: PointValues) -> PointValues:
        pairs = (self.left_variable, self.right_variable), (self.right_variable, self.left_variable)
        return {**values, **{target: values[source] for target, source in pairs if source in values}}


@dataclass(frozen=True)
class Complement:
    """A move that maps the value x of `variable`, in [0, 1], to 1 - x."""

    variable: Expr

    @property
    def targets(self) -> set[object]:
        return {self.variable}

    def __call__(self, values: PointValues) -> PointValues:
        return {v: 1 - x if v is self.variable else x for v, x in values.items()}


Move = Transposition | NodeExchange | Complement
Swap = tuple[Move, ...]  # simultaneous moves, which form an involution


def apply_swap(swap: Swap, values: PointValues) -> PointValues:
    for move in swap:
        values = move(values)
    return values


def list_transpositions(plate: Plate, labels: Sequence[int], nodes: Mapping[Expr, Node]) -> list[Move]:
    axes = {latent: node.dist.axis for latent, node in nodes.items() if isinstance(node.dist, Categorical)}
    indicators = tuple(variable for variable, axis in axes.items() if axis is plate.axis)
    return [Transposition(plate, pair, indicators) for pair in itertools.combinations(labels, 2)]


def enumerate_swaps(moves: Sequence[Move]) -> Iterator[Swap]:
    """Yield every combination of compatible `moves`, in order of increasing length."""
    frontier: list[tuple[Swap, int]] = [((), 0)]
    while frontier:
        prefixes, frontier = frontier, []
        for swap, start in prefixes:
            for i in range(start, len(moves)):
                if all(_are_compatible(move, moves[i]) for move in swap):
                    frontier.append(((*swap, moves[i]), i + 1))
                    yield frontier[-1][0]


def _are_compatible(a: Move, b: Move) -> bool:
    if isinstance(a, Transposition) and isinstance(b, Transposition) and a.pair != b.pair:
        return False
    return a.targets.isdisjoint(b.targets)
