"""Parses tokens into an AST by operator precedence. Only brackets cause recursion."""

import math
from dataclasses import dataclass

from pgmcli import limits
from pgmcli.errors import InputError, Location
from pgmcli.spec.expression import ast
from pgmcli.spec.expression.ast import Name, Syntax
from pgmcli.spec.expression.lexer import (
    YAML_INFINITY,
    YAML_NAN,
    Token,
    abbreviate_text,
    make_limit_error,
    tokenise_expression,
)
from pgmcli.spec.yaml.tree import YamlScalar, make_option_scalar

PREFIX_PRECEDENCE = {"not": 3, "-": 7}
INFIX_OPERATORS = {1: "or", 2: "and", 4: "== != < <= > >=", 5: "+ -", 6: "* / % @", 8: "** ^"}
INFIX_PRECEDENCE = {name: level for level, names in INFIX_OPERATORS.items() for name in names.split()}
UNEXPECTED_HINTS = {
    "=": "compare with `==`",
    ",": "enclose a list in square brackets; the decimal separator is a point",
    ":": "`:` must be an entire index, as in `w[z, :]`; ranges are not supported",
    ".": "a dot joins a table and its column, as in `homes.x`; infinity is `inf`",
    "not": "enclose `not` and its operand in parentheses",
    "/": "for integer division write `floor(a / b)`",
    "if": "write `where(condition, a, b)`",
    "in": "compare with each label, as in `band == 'g' or band == 'r'`",
    "is": "compare with `==`",
}


def parse_expression(text: str, option_name: str) -> Syntax:
    """Parse `text` from the command line; messages cite `option_name`, such as `set`, as the file."""
    return parse_scalar(make_option_scalar(option_name, text))


def parse_scalar(scalar: YamlScalar) -> Syntax:
    parser = _ExpressionParser(scalar)
    syntax = parser.parse_expression()
    parser.expect_terminator("end")
    return syntax


@dataclass(slots=True)
class _PendingOperation:
    """Operators of equal precedence without their last operand. A prefix has empty `operands`."""

    precedence: int
    start: int
    operators: list[str]
    operands: list[Syntax]


class _ExpressionParser:
    def __init__(self, scalar: YamlScalar) -> None:
        self.locate = scalar.make_locator()
        self.tokens = tokenise_expression(scalar.text, self.locate)
        self.index = 0
        self.token = self.tokens[0]
        self.prefix_depth = 0

    def parse_expression(self) -> Syntax:
        stack: list[_PendingOperation] = []
        while True:
            self._parse_prefixes(stack)
            start = self.token.start
            operand = self._parse_operand()
            precedence = INFIX_PRECEDENCE.get(self.token.kind, 0)
            while stack and stack[-1].precedence > precedence:
                start = stack[-1].start
                operand = self._reduce_operation(stack.pop(), operand)
            if not precedence:
                return operand
            if not stack or stack[-1].precedence < precedence:
                stack.append(_PendingOperation(precedence, start, [], []))
            stack[-1].operators.append(self._consume_token().kind.replace("^", "**"))
            stack[-1].operands.append(operand)

    def expect_terminator(self, kind: str) -> None:
        """Consume the token of `kind` that must follow a complete expression."""
        token = self.token
        if token.kind in ("name", "number", "quoted", "(") and token.text not in UNEXPECTED_HINTS:
            hint = "write `*` to multiply" + ("" if kind == "end" else ", or `,` to separate")
            raise InputError(f"an operator is missing before `{token.text}`", self._locate_token(), hint)
        if token.kind != kind:
            raise self._make_token_error()
        self._consume_token()

    def _consume_token(self) -> Token:
        token = self.token
        self.index += 1
        self.token = self.tokens[min(self.index, len(self.tokens) - 1)]
        return token

    def _accept_token(self, kind: str) -> bool:
        return self.token.kind == kind and bool(self._consume_token())

    def _locate_token(self) -> Location:
        return self.locate(self.token.start, self.token.end)

    def _locate_span(self, start: int) -> Location:
        return self.locate(start, self.tokens[self.index - 1].end)

    def _make_token_error(self) -> InputError:
        if self.token.kind == "end":
            suffix = f" after `{self.tokens[-2].text}`" if self.index else ""
            return InputError(f"an expression is missing{suffix}", self._locate_token())
        hint = UNEXPECTED_HINTS.get(self.token.text, "")
        return InputError(f"unexpected `{self.token.text}`", self._locate_token(), hint)

    def _parse_prefixes(self, stack: list[_PendingOperation]) -> None:
        while self.token.kind in ("+", "-", "not"):
            if self.token.kind == "not" and stack and stack[-1].precedence > PREFIX_PRECEDENCE["not"]:
                raise self._make_token_error()
            token = self._consume_token()
            if token.kind == "+":
                continue
            self.prefix_depth += 1
            if self.prefix_depth > limits.MAX_EXPRESSION_DEPTH:
                limit = f"{limits.MAX_EXPRESSION_DEPTH} levels of `-` and `not`"
                raise make_limit_error(limit, token, self.locate)
            stack.append(_PendingOperation(PREFIX_PRECEDENCE[token.kind], token.start, [token.kind], []))

    def _reduce_operation(self, operation: _PendingOperation, last_operand: Syntax) -> Syntax:
        location = self._locate_span(operation.start)
        if operation.operands:
            return ast.Infix(location, tuple(operation.operators), (*operation.operands, last_operand))
        self.prefix_depth -= 1
        return ast.Unary(location, operation.operators[0], last_operand)

    def _parse_operand(self) -> Syntax:
        start = self.token.start
        operand: Syntax
        if self._accept_token("("):
            operand = self.parse_expression()
            self.expect_terminator(")")
        elif self._accept_token("["):
            items = []
            while self.token.kind != "]":
                items.append(self.parse_expression())
                if not self._accept_token(","):
                    break
            self.expect_terminator("]")
            operand = ast.ListLiteral(self._locate_span(start), tuple(items))
        else:
            operand = self._parse_atom()
            if isinstance(operand, Name) and operand.table is None and self._accept_token("("):
                operand = self._parse_call(operand, start)
        for _ in range(limits.MAX_EXPRESSION_DEPTH + 1):
            if not self._accept_token("["):
                return operand
            operand = self._parse_subscript(operand, start)
        limit = f"{limits.MAX_EXPRESSION_DEPTH} consecutive subscripts"
        raise make_limit_error(limit, self.token, self.locate)

    def _parse_atom(self) -> Syntax:
        if self.token.kind not in ("number", "quoted", "name"):
            raise self._make_token_error()
        token = self._consume_token()
        location = self._locate_span(token.start)
        if token.kind == "quoted":
            return ast.StringLiteral(location, token.text[1:-1])
        if token.text in YAML_INFINITY:
            return ast.NumberLiteral(location, math.inf, token.text)
        if token.text in YAML_NAN:
            hint = "missing values are allowed only in a table: under `values`, or in a data file"
            raise InputError(f"`{token.text}` (NaN) is not allowed in an expression", location, hint)
        if token.kind == "number":
            if math.isinf(value := float(token.text)):
                hint = "the maximum is 1.8e308; infinity is `inf`"
                raise InputError(f"`{abbreviate_text(token.text)}` overflows float64", location, hint)
            return ast.NumberLiteral(location, value, token.text)
        if self.token.kind == "." and self.tokens[self.index + 1].kind == "name":
            self._consume_token()
            column = self._consume_token()
            location = self._locate_span(token.start)
            if self.token.kind == "(":
                hint = f"call a function by its unqualified name, as in `{column.text}(x)`"
                raise InputError(f"`{token.text}.{column.text}` is not a function", location, hint)
            return Name(location, column.text, token.text)
        return Name(location, token.text)

    def _parse_call(self, function: Name, start: int) -> ast.Call:
        arguments: list[Syntax] = []
        keywords: dict[str, tuple[Name, Syntax]] = {}
        while self.token.kind != ")":
            if self.token.kind == "name" and self.tokens[self.index + 1].kind == "=":
                keyword = Name(self._locate_token(), self._consume_token().text)
                if keyword.name in keywords:
                    raise InputError(f"the argument `{keyword.name}` is repeated", keyword.location)
                self._consume_token()
                keywords[keyword.name] = keyword, self.parse_expression()
            elif keywords:
                last_keyword = next(reversed(keywords))
                hint = f"add a keyword; or if `{last_keyword}=` is a comparison, write `==`"
                message = f"a positional argument follows the keyword argument `{last_keyword}`"
                raise InputError(message, self._locate_token(), hint)
            else:
                arguments.append(self.parse_expression())
            if not self._accept_token(","):
                break
        self.expect_terminator(")")
        return ast.Call(self._locate_span(start), function, tuple(arguments), tuple(keywords.values()))

    def _parse_subscript(self, target: Syntax, start: int) -> ast.Subscript:
        indices: list[Syntax | None] = []
        while not indices or self._accept_token(","):
            indices.append(None if self._accept_token(":") else self.parse_expression())
            if indices[-1] is None and self.token.kind not in (",", "]"):
                raise InputError("a subscript cannot be a range", self._locate_token(), UNEXPECTED_HINTS[":"])
        self.expect_terminator("]")
        return ast.Subscript(self._locate_span(start), target, tuple(indices))
