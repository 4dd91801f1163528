"""Defines discrete factor networks, and table arithmetic that is efficient for many short axes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]

SMALL_TABLE_SIZE = 2048  # entries, up to which call overhead dominates
MIN_INNER_LOOP = 64  # entries in an efficient NumPy inner loop


@dataclass(frozen=True, eq=False)
class FactorBlock:
    """A stack of factor tables of one shape, such as all horizontal edges of a lattice.

    A variable may occur twice in one scope, and a scope may be empty.
    """

    scopes: Indices  # [table, position]
    log_tables: Array  # [table, *states], or [1, *states] if shared; -inf is a zero potential
    is_conditional: bool = False  # each table sums to 1 over its last axis, so it can be pruned


@dataclass(frozen=True, eq=False)
class Network:
    cardinalities: Indices  # the number of states of each variable
    blocks: Sequence[FactorBlock]


@dataclass(frozen=True, eq=False)
class VariableGroup:
    """The network variables of one node, one per element in C order."""

    labels: tuple[Sequence[str], ...]  # per plate
    states: Sequence[str]
    variables: Indices  # -1 for an element that the spec observes
    observed_states: Indices | None = None  # the state of each observed element


@dataclass(frozen=True, eq=False)
class NamedNetwork:
    network: Network
    groups: Mapping[str, VariableGroup]
    # The fields, before evidence, whose partition functions `network` omits; None if unknown.
    unnormalised_fields: Sequence[Network] | None = ()
    notes: Sequence[str] = ()


def add_tables(terms: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Return the sum of `terms`, broadcast to `shape`, as a new array."""
    if math.prod(shape) <= SMALL_TABLE_SIZE:
        total = np.zeros(shape)
        for term in terms:
            total += term
        return total
    total = np.zeros((1,) * len(shape))
    for term in sorted(terms, key=np.size):
        joint_shape = np.broadcast_shapes(total.shape, term.shape)
        out = total if total.shape == joint_shape else None
        left, right = (_expand_trailing_axes(operand, joint_shape) for operand in (total, term))
        total = np.add(left, right, out=out, order="C")
    return total if total.shape == shape else np.broadcast_to(total, shape).copy()


def _expand_trailing_axes(term: Array, shape: tuple[int, ...]) -> Array:
    """Repeat `term` along the last axes of `shape`, so that they form one contiguous inner loop."""
    axis, loop_length = len(shape), 1
    while axis and loop_length < MIN_INNER_LOOP:
        axis -= 1
        loop_length *= shape[axis]
    trailing_shape = term.shape[axis:]
    if trailing_shape == shape[axis:] or math.prod(trailing_shape) == 1:
        return term
    indices = np.broadcast_to(np.arange(math.prod(trailing_shape)).reshape(trailing_shape), shape[axis:])
    return term.reshape(*term.shape[:axis], -1).take(indices, axis=-1)


def marginalise_table(table: Array, shape: tuple[int, ...]) -> Array:
    """Sum `table` over each axis that has length 1 in `shape`."""
    if table.size <= SMALL_TABLE_SIZE:
        return table.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
    outer_size = 1
    for is_summed, axes in itertools.groupby(zip(table.shape, shape, strict=True), lambda pair: pair[1] == 1):
        length = math.prod(size for size, _ in axes)
        inner_size = table.size // (outer_size * length)
        if not is_summed:
            outer_size *= length
        elif inner_size > 8 or length * inner_size > SMALL_TABLE_SIZE:
            table = np.einsum("ijk->ik", table.reshape(outer_size, length, inner_size))
        else:
            table = table.reshape(outer_size, -1) @ np.tile(np.eye(inner_size), (length, 1))
    return table.reshape(shape)
