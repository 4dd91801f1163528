"""Resolves the names of nodes, elements and states to indices in a network."""

from collections.abc import Mapping, Sequence

import numpy as np

from pgmcli.discrete.network import Indices, VariableGroup
from pgmcli.errors import InputError, format_names, suggest_name
from pgmcli.labels import find_labels, format_element_names, normalise_label

Groups = Mapping[str, VariableGroup]  # keyed by node name
MAX_SUGGESTION_CANDIDATES = 2000  # names compared for a spelling suggestion


def find_elements(groups: Groups, reference: str) -> tuple[str, Indices]:
    """Return the node name and C-order indices for a `reference` such as `spin` or `spin[5,5]`."""
    if reference not in groups and (normalised_name := normalise_label(reference)) in groups:
        reference = normalised_name
    if reference in groups:
        return reference, np.arange(len(groups[reference].variables))
    name, _, subscript = reference.partition("[")
    if name not in groups:
        raise _build_lookup_error(f"`{name}` is not a discrete random node", name, list(groups), "nodes")
    plates = groups[name].labels
    if not plates:
        message = f"`{name}` has no plates, so `{reference}` is not an element"
        raise InputError(message, hint=f"write `{name}`")
    index_labels = subscript.removesuffix("]").split(",", -1 if len(plates) > 1 else 0)
    if len(index_labels) != len(plates) or not subscript.endswith("]"):
        raise _build_element_error(f"`{reference}` is not an element of `{name}`", name, groups[name])
    flat_index = 0
    for label, labels in zip(map(str.strip, index_labels), plates, strict=True):
        [position] = find_labels([label], labels)
        if position < 0:
            message = f"`{name}` has no label `{label}` in `{reference}`"
            raise _build_lookup_error(message, label, labels, "labels")
        flat_index = flat_index * len(labels) + position
    return name, np.array([flat_index])


def find_state(groups: Groups, reference: str, state: str) -> tuple[VariableGroup, int, int]:
    """Return the group, element index and state index for the assignment `reference=state`."""
    name, indices = find_elements(groups, reference)
    group = groups[name]
    if len(indices) != 1:
        message = f"`{name}` has {len(indices):,} elements, but a state applies to one element"
        raise _build_element_error(message, name, group)
    [position] = find_labels([state], group.states)
    if position < 0:
        raise _build_lookup_error(f"`{state}` is not a state of `{reference}`", state, group.states, "states")
    return group, int(indices[0]), position


def _build_element_error(message: str, name: str, group: VariableGroup) -> InputError:
    example = format_names(format_element_names(name, group.labels, range(len(group.variables))[:1]))
    return InputError(message, hint=f"name one element, such as {example}")


def _build_lookup_error(message: str, name: str, candidates: Sequence[str], kind: str) -> InputError:
    suggestion = "" if name.isdigit() else suggest_name(name, candidates[:MAX_SUGGESTION_CANDIDATES])
    if not candidates:
        return InputError(message, hint=f"there are no such {kind}")
    return InputError(message, hint=suggestion or f"the {kind} are {format_names(candidates)}")
