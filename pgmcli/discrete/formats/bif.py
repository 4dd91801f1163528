"""Parses the Bayesian Interchange Format, in the unquoted dialect and the quoted one of JavaBayes."""

import itertools
import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from pgmcli.discrete.formats.builder import ImportedNetwork, NetworkBuilder, ParsedTable
from pgmcli.discrete.formats.lexer import TokenStream
from pgmcli.errors import InputError, Location, format_names, suggest_name

# Commas, comments and properties are skipped. A name may be `<7.5` or `Asy/Patchy`.
TOKEN_PATTERN = re.compile(
    r"""[\s,]*+(?:
        //[^\n]* | /\*.*?(?:\*/|\Z) | \Z
      | property\s++(?![{}|),])(?:"[^"\n]*"|[^;])*+;?
      | ( [{}()\[\];|] | (?:[^\s,{}()\[\];|"/]++|/(?![/*]))++ | "[^"\n]*" | " )
    )""",
    re.VERBOSE | re.DOTALL,
)
DELIMITERS = frozenset('{}()[];|"') | {"", '""'}
COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
# One state of a list: the comma inside an interval such as `(35,60]` is not a separator.
UNQUOTED_STATE = re.compile(r"(?:[\[(][^\[\]()]*+[\])]|[^,])++")


def parse_network(content: bytes, file: str) -> ImportedNetwork:
    tokens = TokenStream(content, file, TOKEN_PATTERN)
    builder = NetworkBuilder(file, is_directed=True)
    table_starts = []  # a table may precede the declarations of its variables
    while tokens.peek_token():
        if tokens.accept_token("variable"):
            _parse_variable(tokens, builder)
        elif tokens.accept_token("probability"):
            table_starts.append(tokens.position)
            tokens.position = _find_token(tokens, "}")
            if not tokens.accept_token("}"):
                raise tokens.build_error("the `probability` block has no closing `}`", table_starts[-1] - 1)
        elif tokens.accept_token("network"):
            _parse_names(tokens)
            tokens.require_token("{")
            tokens.require_token("}")
        else:
            raise tokens.build_syntax_error("`network`, `variable` or `probability`")
    for tokens.position in table_starts:
        builder.tables.append(_parse_table(tokens, builder))
    return builder.build_network()


def _parse_names(tokens: TokenStream) -> list[str]:
    names = []
    while (token := tokens.peek_token()) not in DELIMITERS:
        names.append(token.strip('"'))
        tokens.position += 1
    return names


def _find_token(tokens: TokenStream, token: str) -> int:
    """Return the index of the next `token`, or of the last token if there is none."""
    try:
        return tokens.texts.index(token, tokens.position)
    except ValueError:
        return len(tokens.texts) - 1


def _read_unquoted_states(tokens: TokenStream, left_index: int, right_index: int, count: int) -> list[str]:
    """Return the states between two delimiters, or an empty list unless there are `count` of them.

    bnlearn writes states verbatim and joins them with `, `, so they may contain spaces, brackets and commas.
    """
    text = COMMENT.sub("", tokens.get_text_between(left_index, right_index))
    if '"' in text:
        return []
    for fields in (UNQUOTED_STATE.findall(text), re.split(r",\s", text)):
        states = [field.strip() for field in fields]
        if len(states) == count and all(states) and not any("\n" in state for state in states):
            tokens.position = right_index
            return states
    return []


def _parse_variable(tokens: TokenStream, builder: NetworkBuilder) -> None:
    locate, name = partial(tokens.get_location, tokens.position), tokens.peek_token()
    if name in DELIMITERS:
        raise tokens.build_syntax_error("the name of a variable")
    tokens.position += 1
    for token in ("{", "type", "discrete", "["):
        tokens.require_token(token)
    count_index, state_count = tokens.position, tokens.read_integer("the number of states")
    tokens.require_token("]")
    tokens.require_token("{")
    list_index = tokens.position - 1
    states, name = _parse_names(tokens), name.strip('"')
    if len(states) != state_count or tokens.peek_token() != "}":
        states = _read_unquoted_states(tokens, list_index, _find_token(tokens, "}"), state_count) or states
    tokens.require_token("}")
    if len(states) != state_count:
        message = f"`{name}` declares {state_count:,} states, but lists {len(states):,}"
        raise tokens.build_error(message, count_index)
    tokens.accept_token(";")
    tokens.require_token("}")
    builder.declare_variable(name, states, locate)


def _parse_scope(tokens: TokenStream, builder: NetworkBuilder) -> list[int]:
    """Parse `( child | parents )`, where `|` is optional, and return the scope with the child last."""
    tokens.require_token("(")
    scope: list[int] = []
    while (token := tokens.peek_token()) not in DELIMITERS:
        scope.append(builder.find_variable(token.strip('"'), partial(tokens.get_location, tokens.position)))
        tokens.position += 1
        if len(scope) == 1:
            tokens.accept_token("|")
    if not scope:
        raise tokens.build_syntax_error("the name of a variable")
    tokens.require_token(")")
    return [*scope[1:], scope[0]]


def _parse_table(tokens: TokenStream, builder: NetworkBuilder) -> ParsedTable:
    locate = partial(tokens.get_location, tokens.position - 1)
    scope = _parse_scope(tokens, builder)
    entry_count = builder.reserve_table(scope, locate)
    *parents, child = (builder.variables[index] for index in scope)
    cardinality = len(child.states)
    tokens.require_token("{")
    if tokens.accept_token("table"):  # in this form the child varies slowest
        start = tokens.position
        columns = np.reshape(_parse_probabilities(tokens, entry_count), (cardinality, -1))
        tokens.require_token("}")
        return ParsedTable(scope, columns.T.ravel(), locate, lambda row: tokens.get_location(start + row))
    positions = [{state: i for i, state in enumerate(parent.states)} for parent in parents]
    is_verbatim = any(TOKEN_PATTERN.findall(state)[0] != state for states in positions for state in states)
    rows: dict[int | None, list[float]] = {}  # the key None is the default row
    row_starts: dict[int | None, int] = {}
    while not tokens.accept_token("}"):
        start = tokens.position
        row = _parse_row_index(tokens, positions, is_verbatim) if tokens.accept_token("(") else None
        if tokens.position == start and not tokens.accept_token("default"):
            raise tokens.build_syntax_error("a row such as `(yes) 0.1, 0.9;`, `default` or `}`")
        if row in rows:
            raise tokens.build_error(f"the table of `{child.name}` has a duplicate row", start)
        rows[row], row_starts[row] = _parse_probabilities(tokens, cardinality), start
    default, row_count = rows.pop(None, None), entry_count // cardinality
    if len(rows) == row_count:
        entries = np.array([rows[row] for row in range(row_count)])
    elif default:
        entries = np.tile(default, (row_count, 1))
        for row, probabilities in rows.items():
            entries[row] = probabilities
    else:
        missing_row = next(row for row in itertools.count() if row not in rows)
        raise InputError(f"{builder.format_row_name(scope, missing_row)} is missing", locate())

    def locate_row(row: int) -> Location:
        return tokens.get_location(row_starts.get(row) or row_starts[None])

    return ParsedTable(scope, entries.ravel(), locate, locate_row)


def _parse_row_index(tokens: TokenStream, parents: Sequence[dict[str, int]], is_verbatim: bool) -> int:
    """Parse a state for each parent. `is_verbatim` is whether an unquoted state may span several tokens."""
    row, first_index = 0, tokens.position
    states = _read_row_states(tokens, len(parents)) if is_verbatim else []
    for axis, positions in enumerate(parents):
        state = states[axis] if states else tokens.peek_token().strip('"')
        if state not in positions:
            if not states and tokens.peek_token() in DELIMITERS:
                raise tokens.build_syntax_error("a state for each parent")
            index = first_index if states else tokens.position
            hint = suggest_name(state, positions) or f"the states are {format_names(positions)}"
            raise tokens.build_error(f"`{state}` is not a state of parent variable {axis + 1}", index, hint)
        row = row * len(positions) + positions[state]
        tokens.position += not states
    tokens.require_token(")")
    return row


def _read_row_states(tokens: TokenStream, count: int) -> list[str]:
    """Read the parent states up to the last `)` before the row's `;`, since a state may contain `)`."""
    indices = range(_find_token(tokens, ";"), tokens.position, -1)
    right_index = next((index for index in indices if tokens.texts[index] == ")"), None)
    return _read_unquoted_states(tokens, tokens.position - 1, right_index, count) if right_index else []


def _parse_probabilities(tokens: TokenStream, count: int) -> list[float]:
    probabilities = tokens.read_floats(count, f"{count:,} probabilities")
    if not tokens.accept_token(";"):
        raise tokens.build_syntax_error(f"`;` after {count:,} probabilities")
    return probabilities
