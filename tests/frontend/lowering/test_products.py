"""Matrix products, Einsum and determinants."""

import numpy as np
import pytest

from helpers.checks import Fed, check, check_op, floats, parse, refusal, single


@pytest.mark.parametrize("given", [np.asarray, Fed])
@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 4, 3), (3,)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 0), (0, 3))]
)
def test_matmul(left, right, given):
    check_op("MatMul", floats(*left), given(floats(*right, seed=1)))


@pytest.mark.parametrize("perm", [[0, 3, 1, 2], [0, 2, 1, 3]])
def test_square_of_a_transposed_tensor(perm):
    check(parse(f"(float[3,3,3,3] x) => (y) {{ t = Transpose<perm={perm}>(x) y = MatMul(t, t) }}"))


def test_integer_matmul_is_exact():
    check_op("MatMul", np.int32([[2**20 + 1, 3], [-5, 7]]), Fed(np.int32([[1001, -2], [3, 4]])))


@pytest.mark.parametrize("given", [np.asarray, Fed])
@pytest.mark.parametrize(
    ("addend", "attributes"),
    [(None, {"transA": 1}), (floats(3), {"transB": 1}), (floats(3, 1), {"alpha": 0.5, "beta": -2.0})],
)
def test_gemm(addend, attributes, given):
    check_op("Gemm", floats(3, 3), given(floats(3, 3, seed=1)), addend, **attributes)


@pytest.mark.parametrize("dynamic_axes", [(), (0, 1)])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bmchw,bnmc->bmhwn", [(2, 3, 4, 2, 5), (2, 6, 3, 4)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ij,ij->", [(3, 4), (3, 4)]),
        ("ij,jk->ik", [(3, 4), (1, 2)]),
        ("ijk,kl->l", [(2, 3, 4), (4, 1)]),
        ("iji->j", [(3, 2, 3)]),
        ("iii->i", [(3, 3, 3)]),
        ("ba", [(2, 3)]),
    ],
)
def test_einsum(equation, shapes, dynamic_axes):
    first, *others = (floats(*shape, seed=seed) for seed, shape in enumerate(shapes))
    check_op("Einsum", Fed(first, dynamic_axes), *map(Fed, others), equation=equation)


@pytest.mark.parametrize("equation", ["ijk->i", "ij->k", "ij,jk", "ij->ii"])
def test_einsum_that_does_not_fit_is_refused(equation):
    assert f"'{equation}'" in refusal(single("Einsum", floats(2, 2), equation=equation)[0])


@pytest.mark.parametrize(
    "x",
    [floats(1, 1), Fed(floats(3, 2, 5, 5), (0,)), np.float32([[[0, 1], [2, 3]], [[0, 1], [0, 2]], [[1, 2], [2, 4]]])],
)
def test_det(x):
    check_op("Det", x)
