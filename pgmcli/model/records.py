from dataclasses import dataclass

from pgmcli.expr.graph import Expr
from pgmcli.model.grounding.partition_function import PriorField
from pgmcli.model.nodes import ExtraTerm
from pgmcli.model.plates import Plate
from pgmcli.spec.records import ExpectSpec


@dataclass(frozen=True)
class Assertion:
    """Holds an `expect` condition, each element of which must hold with the specified probability."""

    spec: ExpectSpec
    expr: Expr
    plates: tuple[Plate, ...]


@dataclass(frozen=True)
class MarkovField:
    members: tuple[str, ...]
    parents: tuple[str, ...]  # random nodes outside the field that its factors use
    terms: tuple[ExtraTerm, ...]  # one per factor
    normaliser: ExtraTerm | None = None  # set if the normaliser depends on latent variables
    prior_field: PriorField | None = None  # ignores observations; set if the normaliser is constant
