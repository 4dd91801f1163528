import ast
import random

import pytest

from pgmcli.errors import InputError
from pgmcli.spec import parse_expression
from pgmcli.spec.expression.ast import (
    Call,
    Infix,
    ListLiteral,
    Name,
    NumberLiteral,
    StringLiteral,
    Subscript,
    Unary,
    walk_ast,
)


def parse_text(text):
    return parse_expression(text, "set")


def format_parenthesised(syntax):
    match syntax:
        case NumberLiteral():
            return f"{syntax.value:g}"
        case StringLiteral():
            return repr(syntax.text)
        case Name():
            return f"{syntax.table}.{syntax.name}" if syntax.table else syntax.name
        case Unary():
            return f"({syntax.operator} {format_parenthesised(syntax.operand)})"
        case Infix():
            operator_pairs = zip(syntax.operators, syntax.operands[1:], strict=True)
            suffix = "".join(f" {op} {format_parenthesised(operand)}" for op, operand in operator_pairs)
            return f"({format_parenthesised(syntax.operands[0])}{suffix})"
        case Call():
            keyword_args = [f"{name.name}={format_parenthesised(value)}" for name, value in syntax.keywords]
            arguments = ", ".join([*map(format_parenthesised, syntax.arguments), *keyword_args])
            return f"{syntax.function.name}({arguments})"
        case Subscript():
            indices = ", ".join(format_parenthesised(index) if index else ":" for index in syntax.indices)
            return f"{format_parenthesised(syntax.target)}[{indices}]"
        case ListLiteral():
            return f"[{', '.join(map(format_parenthesised, syntax.items))}]"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-x^2", "(- (x ** 2))"),
        ("2^3**2", "(2 ** 3 ** 2)"),
        ("2^-1 * 3", "((2 ** (- 1)) * 3)"),
        ("010 + 1e-3 - .5 + 2.", "(10 + 0.001 - 0.5 + 2)"),
        ("lambda * σ / x̄_1", "(lambda * σ / x̄_1)"),
        ("not 0 < x <= 1 or note", "((not (0 < x <= 1)) or note)"),
        ("f(homes.x, [1, +2,], over=p,)", "f(homes.x, [1, 2], over=p)"),
        ("w[z, :]['a, (b'] @ flat()", "(w[z, :]['a, (b'] @ flat())"),
    ],
)
def test_expression_parses_to_expected_tree(text, expected):
    assert format_parenthesised(parse_text(text)) == expected


def generate_expression(rng, depth):
    if depth == 0:
        return rng.choice("abc")
    left, right = (generate_expression(rng, rng.randrange(depth)) for _ in range(2))
    operator = rng.choice(["+", "-", "*", "/", "%", "@", "**", "<", "==", "and", "or"])
    candidates = [f"{left} {operator} {right}"] * 5 + [
        f"-{left}",
        f"not {left}",
        f"({left})",
        f"f({left})[{right}]",
    ]
    return rng.choice(candidates)


def test_operator_precedence_matches_python():
    rng = random.Random(0)
    for _ in range(2000):
        text = generate_expression(rng, 6)
        try:
            expected = ast.dump(ast.parse(text))
        except SyntaxError:
            with pytest.raises(InputError):
                parse_text(text)
        else:
            assert ast.dump(ast.parse(format_parenthesised(parse_text(text)))) == expected, text


def test_node_locations_span_source_text():
    text = "(a + b) * -f(t.x, k=2)[i]"
    spans = [text[node.location.column - 1 :][: node.location.length] for node in walk_ast(parse_text(text))]
    assert spans == [text, "a + b", "a", "b", text[10:], text[11:], "f(t.x, k=2)", "t.x", "2", "i"]


@pytest.mark.parametrize(
    ("prefix", "suffix"), [("(", ")"), ("-f(1 + ", ")"), ("[", "]"), ("a[", "]"), ("-", "")]
)
def test_nesting_depth_is_limited_to_200(prefix, suffix):
    assert "x" in [
        node.name
        for node in walk_ast(parse_text(prefix * 200 + "x" + suffix * 200))
        if isinstance(node, Name)
    ]
    with pytest.raises(InputError, match="limit of 200"):
        parse_text(prefix * 201 + "x" + suffix * 201)


@pytest.mark.parametrize("text", ["2^-" * 5000 + "x", "not " * 5000 + "x", "x" + "[1]" * 5000])
def test_excessive_depth_without_parentheses_is_rejected(text):
    with pytest.raises(InputError, match="limit of 200"):
        parse_text(text)


@pytest.mark.parametrize("operator", [" + ", " + -", "^"])
def test_long_operator_chain_parses_to_flat_node(operator):
    assert len(parse_text(operator.join(["x"] * 5000)).operands) == 5000


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("", 1, "missing"),
        ("a +", 4, r"missing after `\+`"),
        ("2x", 2, "operator is missing"),
        ("2(a + b)", 2, "operator is missing"),
        ("f(a, (b)", 2, "never closed"),
        ("f(a]", 4, r"expected `\)`"),
        ("a)", 2, "unmatched"),
        ("a = 1", 3, "`==`"),
        ("where(a = 1, b, c)", 14, "`==`"),
        ("f(a=1, a=2)", 8, "repeated"),
        ("a == 'b", 6, "close the quote"),
        ("a − b", 3, "minus"),
        ("x²", 2, "power"),
        ("a\u200b", 2, r"U\+200B"),
        ("np.exp(x)", 1, r"`exp\(x\)`"),
        ("a[1:3]", 4, "ranges are not supported"),
        ("0,5", 2, "decimal separator"),
        ("1e999", 1, "overflows float64"),
    ],
)
def test_syntax_error_is_reported_with_column(text, column, message):
    with pytest.raises(InputError, match=message) as exc_info:
        parse_text(text)
    assert str(exc_info.value.diagnostics[0].location) == f"--set:1:{column}"
