import numpy as np
import pytest

from pgmcli.errors import InputError
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.model.plates import get_plate_axes

V, M = np.array([1.0, 2.0, 4.0]), np.array([[1.0, 2, 3], [4, 5, 6], [7, 8, 10]])
D = abs(V[:, None] - V) / 1.5
SPEC = """
    plates: {{p: [a, b, c], q: 2}}
    nodes:
      v: {{plate: p, value: [1, 2, 4]}}
      M: {{plate: [p, p], value: [[1, 2, 3], [4, 5, 6], [7, 8, 10]]}}
      it: {}
"""


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("diag(v)", np.diag(V)),
        ("diag(2, p) + M", 2 * np.eye(3) + M),
        ("outer(v, v^2)", np.outer(V, V**2)),
        ("covariance(v, M)", np.outer(V, V) * M),
        ("2 * M @ v * v", 2 * M @ V * V),
        ("M @ diag(v) @ M", M @ np.diag(V) @ M),
        ("stack([[1, 2], [3, 4]], q, q)", [[1, 2], [3, 4]]),
        ("M['b', :] + v", M[1] + V),
        ("M[:, 'b'] + v", M[:, 1] + V),
        ("(2 * M)['a', 'c']", 6),
        ("M[labels(p), labels(p)]", np.diag(M)),
        ("sum(M, p, p)", M.sum()),
        ("rbf(v, 1.5)", np.exp(-(D**2) / 2)),
        ("matern12(v, 1.5)", np.exp(-D)),
        ("matern32(v, 1.5)", (1 + 3**0.5 * D) * np.exp(-(3**0.5) * D)),
        ("matern52(v, 1.5)", (1 + 5**0.5 * D + 5 * D**2 / 3) * np.exp(-(5**0.5) * D)),
        ("periodic(v, 0.7, 1.5)", np.exp(-2 * np.sin(np.pi * D) ** 2 / 0.49)),
    ],
)
def test_matrix_expression_matches_numpy(build_model, formula, expected):
    node = build_model(SPEC.format(f'"{formula}"')).nodes["it"]
    np.testing.assert_allclose(evaluate_fixed(node.expr, get_plate_axes(node.plates)), expected)


def format_node(plates, dist, extra_keys=""):
    return f'{{plate: {plates}, dist: "{dist}", {extra_keys}}}'


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("M + v", "cannot be combined element-wise"),
        ("maximum(v, M)", "cannot be combined element-wise"),
        ("where(v > 1, M, 0)", "cannot be combined element-wise"),
        ("{plate: [p, p], value: v}", "cannot be combined element-wise"),
        (format_node("[p, p]", "normal(v, 1)"), "cannot be combined element-wise"),
        ("{plate: [p, p, p], value: 1}", "at most twice, for a square matrix"),
        ("sum(M, p)", "along rows or columns"),
        ("v @ v", "takes a square matrix"),
        ("diag(2)", "requires a vector on one plate"),
        ("rbf(v, v)", "cannot vary along `p`"),
        ("matern32(v, -1)", "must be positive, but is -1"),
        ("covariance(-v, M)", "must be non-negative"),
        (format_node("p", "normal(M, 1)"), "indexed twice by plate `p`"),
        (format_node("p", "mvnormal(0, v, over=p)"), "must be a matrix on `[p, p]`"),
        (format_node("p", "mvnormal(0, M, over=p)"), "must be symmetric"),
        (format_node("q", "mvnormal(0, [[1, 2], [2, 1]], q)"), "semidefinite, but has an eigenvalue of -1"),
        (
            format_node("q", "mvnormal(0, [[0.1, 0.3], [0.3, 0.9]], q)", "observed: 0"),
            "must be positive definite",
        ),
        (format_node("q", "mvnormal(0, precision=[[1, 1], [1, 1]], over=q)"), "must be positive definite"),
        (format_node("p", "mvstudent_t(v, 0, diag(v), p)"), "cannot vary along `p`"),
        (format_node("p", "lkj(1, over=p)"), "plate: [p, p]"),
        (format_node("[p, p]", "lkj(1, over=p)", "observed: M"), "with 1 on its diagonal"),
        (format_node("q", "multinomial(3, 0.5, q)"), "must be observed"),
        (format_node("q", "multinomial(3, 0.5, q)", "observed: [1, 1]"), "that sum to `n`"),
    ],
)
def test_invalid_matrix_expression_is_rejected(build_model, node, message):
    with pytest.raises(InputError) as exc_info:
        build_model(SPEC.format(node))
    assert message in str(exc_info.value)


def test_invalid_covariance_error_reports_data_row(build_model):
    spec = """
        data: {rows: rows.csv}
        plates: {p: 2}
        nodes:
          y:
            dist: mvnormal(0, stack([[1, c], [c, 1]], p, p), over=p)
            observed: stack([a, a], p)
    """
    with pytest.raises(InputError, match=r"rows.csv:3.*column `c` has `1.5`"):
        build_model(spec, rows="a,c\n1,0.5\n2,1.5\n")


def test_matrix_row_limit_is_enforced(build_model):
    spec = "plates: {{p: {}}}\nnodes:\n  s: halfnormal(1)\n  K: rbf(index(p), s)"
    assert build_model(spec.format(20_000)).nodes["K"].size == 20_000**2
    with pytest.raises(InputError, match="the limit is 20,000 rows"):
        build_model(spec.format(20_001))
