"""Parses the model and evidence files of the UAI inference competitions.

pyAgrum writes tables with the first variable varying fastest, whereas the specification says the last. Only
its comments, which the specification lacks, identify such a file. Each `_reorder_*` function returns the
tables with corrected scopes, or an empty list for a file in the standard order.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pgmcli.discrete.formats.builder import MAX_SCOPE_SIZE, ImportedNetwork, NetworkBuilder, ParsedTable
from pgmcli.discrete.formats.lexer import TokenStream
from pgmcli.errors import InputError, Location
from pgmcli.labels import IntegerLabels

TOKEN_PATTERN = re.compile(r"#.*|([^\s#]+)")
# pyAgrum's comments and indentation.
SCOPE_COMMENT = re.compile(r"   # \S")
FIRST_ROW_INDENT = "\n  "
NAME_COMMENT = re.compile(r"[ \t]*#[ \t]*\S+[ \t]*\n")
ORDER_COMMENT = re.compile(r"[ \t]*#[ \t]*\{(\d{1,9}(?:, *\d{1,9})*)\}")
MARKOV_HEADER_COMMENT = "# nbr Factors"


def parse_network(content: bytes, file: str) -> ImportedNetwork:
    tokens = TokenStream(content, file, TOKEN_PATTERN)
    is_directed = tokens.accept_token("BAYES")
    if not is_directed and not tokens.accept_token("MARKOV"):
        raise tokens.build_syntax_error("`BAYES` or `MARKOV`")
    builder = NetworkBuilder(file, is_directed, allow_evidence=True)
    for index in range(_read_count(tokens, "variables")):
        locate = partial(tokens.get_location, tokens.position)
        state_count = tokens.read_integer(f"the number of states of variable {index}", 1)
        builder.declare_variable(str(index), IntegerLabels(range(state_count)), locate)
    max_index = len(builder.variables) - 1
    headers, scope_end_indices, count_indices = [], [], []
    for _ in range(_read_count(tokens, "tables")):
        locate = partial(tokens.get_location, tokens.position)
        size = tokens.read_integer("the number of variables in a table", int(is_directed), MAX_SCOPE_SIZE)
        scope = [tokens.read_integer("a variable index", 0, max_index) for _ in range(size)]
        headers.append((scope, builder.reserve_table(scope, locate), locate))
        scope_end_indices.append(tokens.position - 1)
    for scope, entry_count, locate in headers:
        count_indices.append(tokens.position)
        if (declared_count := tokens.read_integer("the number of entries in a table")) != entry_count:
            location, hint = tokens.get_location(tokens.position - 1), f"the scope is on line {locate().line}"
            raise builder.build_count_error(declared_count, entry_count, location, hint)
        cardinality = len(builder.variables[scope[-1]].states) if scope else 1
        locate_row = partial(_locate_row, tokens, tokens.position, cardinality)
        entries = tokens.read_floats(entry_count, "an entry of a table")
        builder.tables.append(ParsedTable(scope, entries, locate, locate_row))
    if tokens.peek_token():
        raise tokens.build_syntax_error("the end of the file after the last table")
    if "#" in tokens.source:
        scope_comments = [tokens.get_text_between(index, index + 1) for index in scope_end_indices]
        count_comments = [tokens.get_text_between(index, index + 1) for index in count_indices]
        if is_directed:
            tables = _reorder_cpds(builder.tables, scope_comments, set(count_comments))
        else:
            tables = _reorder_factors(builder.tables, count_comments, MARKOV_HEADER_COMMENT in tokens.source)
        if tables:
            builder.tables = tables
            builder.notes.append("the comments identify a pyAgrum file, so its table order is used")
    return builder.build_network()


def parse_evidence(content: bytes, file: str, cardinalities: Sequence[int]) -> dict[int, int]:
    """Parse a count and that many pairs. An even token count means a leading sample count (old format)."""
    tokens = TokenStream(content, file, TOKEN_PATTERN)
    if len(tokens.texts) % 2 == 0 and not tokens.accept_token("1"):
        hint = "write the number of observed variables, then a variable and a state for each"
        raise tokens.build_error("the file must contain exactly one evidence set", 0, hint)
    evidence: dict[int, int] = {}
    for _ in range(tokens.read_integer("the number of observed variables")):
        variable = tokens.read_integer("a variable index", 0, len(cardinalities) - 1)
        state = tokens.read_integer(f"a state of variable {variable}", 0, cardinalities[variable] - 1)
        if evidence.setdefault(variable, state) != state:
            message = (
                f"variable {variable} is assigned two different states: {evidence[variable]} and {state}"
            )
            raise tokens.build_error(message, tokens.position - 2)
    if tokens.peek_token():
        raise tokens.build_syntax_error("the end of the file after one set of evidence")
    return evidence


def _read_count(tokens: TokenStream, noun: str) -> int:
    count = tokens.read_integer(f"the number of {noun}")
    remaining_count = len(tokens.texts) - tokens.position
    if count > remaining_count:
        message = f"the file declares {count:,} {noun}, but the remaining token count is {remaining_count:,}"
        raise tokens.build_error(message, tokens.position - 1)
    return count


def _locate_row(tokens: TokenStream, start_index: int, cardinality: int, row: int) -> Location:
    return tokens.get_location(start_index + row * cardinality)


def _reorder_cpds(tables: list[ParsedTable], comments: list[str], indents: set[str]) -> list[ParsedTable]:
    """Reverse the parents if each scope ends in pyAgrum's child-name comment. The child stays fastest."""
    if all(len(table.scope) <= 2 for table in tables):
        return []
    if all(map(SCOPE_COMMENT.match, comments)) and indents == {FIRST_ROW_INDENT}:
        return [replace(table, scope=[*reversed(table.scope[:-1]), table.scope[-1]]) for table in tables]
    for table, comment in zip(tables, comments, strict=True):
        if len(table.scope) > 2 and NAME_COMMENT.match(comment):
            raise _build_order_error(table)
    return []


def _reorder_factors(tables: list[ParsedTable], comments: list[str], has_header: bool) -> list[ParsedTable]:
    """Reorder each scope by the comment, such as `# {2, 0, 1}`, that pyAgrum writes after the count."""
    reordered_tables = []
    for table, match in zip(tables, map(ORDER_COMMENT.match, comments), strict=True):
        order = list(map(int, match[1].split(","))) if match else []
        if has_header and sorted(order) == sorted(table.scope):
            reordered_tables.append(replace(table, scope=order[::-1]))
        elif len(table.scope) <= 1:
            reordered_tables.append(table)
        elif has_header or match:
            raise _build_order_error(table)
    return reordered_tables if has_header else []


def _build_order_error(table: ParsedTable) -> InputError:
    reason = "the file has some of the comments of pyAgrum, whose order differs from the UAI specification"
    hint = "if pyAgrum wrote the file, save it again unedited; otherwise delete the `#` comments"
    return InputError(f"the table's entry order is ambiguous: {reason}", table.locate(), hint)
