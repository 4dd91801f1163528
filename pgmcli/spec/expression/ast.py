"""Defines the AST of an expression. Each `location` spans the node's source text."""

from collections.abc import Iterator
from dataclasses import dataclass

from pgmcli.errors import Location


@dataclass(frozen=True, eq=False, slots=True)
class NumberLiteral:
    location: Location
    value: float
    text: str  # verbatim, since `007` may be a label


@dataclass(frozen=True, eq=False, slots=True)
class StringLiteral:
    location: Location
    text: str


@dataclass(frozen=True, eq=False, slots=True)
class Name:
    """`x`, or `homes.x` with a table. `pi`, `inf`, `true` and `false` are names too."""

    location: Location
    name: str
    table: str | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Unary:
    location: Location
    operator: str  # `-` or `not`
    operand: Syntax


@dataclass(frozen=True, eq=False, slots=True)
class Infix:
    """Operands joined by operators of equal precedence, stored flat to limit the depth of a long sum.

    The levels are `or`; `and`; `== != < <= > >=`; `+ -`; `* / % @`; and `**` (or `^`). Powers are
    right-associative, comparisons chain as in `0 < x < 1`, and the others are left-associative.
    """

    location: Location
    operators: tuple[str, ...]
    operands: tuple[Syntax, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    location: Location
    function: Name
    arguments: tuple[Syntax, ...]
    keywords: tuple[tuple[Name, Syntax], ...]


@dataclass(frozen=True, eq=False, slots=True)
class Subscript:
    location: Location
    target: Syntax
    indices: tuple[Syntax | None, ...]  # None is `:`


@dataclass(frozen=True, eq=False, slots=True)
class ListLiteral:
    """`[a, b]` in an expression, or an equivalent YAML list."""

    location: Location
    items: tuple[Syntax, ...]


Syntax = NumberLiteral | StringLiteral | Name | Unary | Infix | Call | Subscript | ListLiteral


def get_children(syntax: Syntax) -> tuple[Syntax, ...]:
    """Return the operands of `syntax`, excluding function and keyword names."""
    match syntax:
        case Unary():
            return (syntax.operand,)
        case Infix():
            return syntax.operands
        case Call():
            return (*syntax.arguments, *(value for _, value in syntax.keywords))
        case Subscript():
            return (syntax.target, *(index for index in syntax.indices if index is not None))
        case ListLiteral():
            return syntax.items
    return ()


def walk_ast(syntax: Syntax) -> Iterator[Syntax]:
    """Yield every node of `syntax` in pre-order."""
    stack = [syntax]
    while stack:
        node = stack.pop()
        yield node
        stack += reversed(get_children(node))
