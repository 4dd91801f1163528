"""Defines the validated model: plates, nodes, values and the symbol table."""

from pgmcli.model.model import ModelIR
from pgmcli.model.nodes import Node

__all__ = ["ModelIR", "Node"]
