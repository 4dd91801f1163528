import numpy as np
import pytest

from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Axis, make_data, make_input
from pgmcli.expr.ops.dct import dct, idct
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.native.kernel import Kernel

row, column = Axis("row", 7), Axis("column", 4)
image = make_input("image", [row, column])
points = np.random.default_rng(0).normal(size=(5, 7, 4))


def build_basis(n):
    k, i = np.ogrid[:n, :n]
    return np.sqrt(np.where(k, 2, 1) / n) * np.cos(np.pi * k * (i + 0.5) / n)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (dct(image, (column, row)), build_basis(7) @ points @ build_basis(4).T),
        (idct(image, (row, column)), build_basis(7).T @ points @ build_basis(4)),
        (dct(image, (column,)), points @ build_basis(4).T),
        (idct(dct(image, (row,)), (row,)), points),
    ],
)
def test_transforms_match_cosine_basis_products(node, expected):
    np.testing.assert_allclose(evaluate([node], {image: points})[0], expected, atol=1e-13)
    native_result = Kernel([image], [(node, node.axes)])(points.reshape(5, -1))
    np.testing.assert_allclose(native_result, expected.reshape(5, -1), atol=1e-13)


def test_first_and_second_derivatives_match_closed_form():
    matrix, x, direction = np.kron(build_basis(7), build_basis(4)), points[0].ravel(), points[1].ravel()
    (gradient_expr,) = build_gradient(reduce_sum(dct(image, image.axes) ** 3, image.axes), [image])
    (hvp_expr,) = build_gradient(
        reduce_sum(gradient_expr * make_data(direction, image.axes), image.axes), [image]
    )
    actual_gradient, actual_hvp = evaluate([gradient_expr, hvp_expr], {image: points[:1]})
    np.testing.assert_allclose(actual_gradient.ravel(), matrix.T @ (3 * (matrix @ x) ** 2), atol=1e-12)
    np.testing.assert_allclose(
        actual_hvp.ravel(), matrix.T @ (6 * (matrix @ x) * (matrix @ direction)), atol=1e-12
    )


def test_operand_is_broadcast_along_missing_axis():
    vector = make_input("line", [row])
    node = idct(vector, (row, column))
    value, actual_gradient = evaluate([node, *build_gradient(node, [vector])], {vector: points[:1, :, 0]})
    np.testing.assert_allclose(
        value[0], build_basis(7).T @ points[0][:, [0] * 4] @ build_basis(4), atol=1e-13
    )
    np.testing.assert_allclose(
        actual_gradient[0], (build_basis(7) @ np.ones((7, 4)) @ build_basis(4).T).sum(axis=1), atol=1e-13
    )
