"""Arithmetic, comparisons, choices, casts and operators on bits."""

import numpy as np
import pytest
from onnx import TensorProto

import encircle
from helpers.checks import (
    Fed,
    assert_same,
    check,
    check_op,
    feeds_for,
    floats,
    load_litert,
    parse,
    refusal,
    run_litert,
    run_onnx,
    single,
)

SPECIAL = np.float32([-np.inf, -3.5, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, 7e4, np.inf, np.nan])
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]


def whole_range(dtype, *shape):
    limits = np.iinfo(dtype)
    numbers = np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    numbers.flat[:3] = limits.min, limits.max, 0
    return numbers


@pytest.mark.parametrize(
    "op", ["Abs", "Neg", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Reciprocal", "Erf", "IsNaN", "IsInf"]
)
def test_unary(op):
    # XNNPACK's own kernels give numbers for the exponential of NaN, and the logarithm of NaN and infinity.
    check_op(op, {"Exp": SPECIAL[:-1], "Log": SPECIAL[:-2]}.get(op, SPECIAL))


@pytest.mark.parametrize("op", ["Exp", "Log"])
def test_infinity_and_nan_without_xnnpack(op, tmp_path):
    model, feeds = single(op, SPECIAL)
    encircle.convert(model, tmp_path / "m.tflite")
    assert_same(run_litert(load_litert(tmp_path / "m.tflite", xnnpack=False), feeds), run_onnx(model, feeds))


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Equal", "Less", "GreaterOrEqual", "Max", "Min"])
@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
def test_binary_broadcasts_both_ways(op, dtype):
    check_op(op, Fed((floats(2, 1, 4) * 9).astype(dtype), (0, 2)), Fed(np.array([[3], [-2], [7]], dtype)))


@pytest.mark.parametrize(("axis", "shape"), [(0, (3,)), (1, (3,)), (0, (3, 3)), (2, (1,))])
def test_opset_6_broadcasts_from_an_axis(axis, shape, tmp_path):
    x, y = floats(3, 3, 3), floats(*shape)
    model, feeds = single("Sub", x, y, opset=6, broadcast=1, axis=axis)
    encircle.convert(model, tmp_path / "m.tflite")
    expected = x - y.reshape(shape + (1,) * (3 - axis - len(shape)))
    np.testing.assert_array_equal(run_litert(tmp_path / "m.tflite", feeds)[0], expected)


@pytest.mark.parametrize("op", ["Sum", "Mean", "Max", "Min"])
def test_variadic(op):
    check_op(op, floats(2, 3), Fed(floats(3)), floats(4, 1, 1))


@pytest.mark.parametrize(
    ("dtype", "fmod"), [("float32", 1), ("int8", 0), ("int8", 1), ("int32", 0), ("int64", 0), ("int64", 1)]
)
def test_mod_signs(dtype, fmod):
    check_op(
        "Mod", np.array([[-128], [-7.5], [0], [6], [9.25]]).astype(dtype), Fed(np.array([-3, 2, 5], dtype)), fmod=fmod
    )


@pytest.mark.parametrize("exponent", [1, 2, 3, 4, 0.5, -0.5, -1])
def test_common_exponents_need_no_pow(exponent):
    assert "POW" not in check_op("Pow", floats(1, 4, low=0.1, high=3), np.full((2, 1), exponent, np.float32))


@pytest.mark.parametrize(
    ("base", "exponent"),
    [
        (np.float32([-2, 0, 1.5]), np.int64([3, 0, -2])),
        (np.int32([-1, 1, 2, -3, 7]), np.int32([-3, -2, -1, 5, 11])),
        (np.int32([7, 10, 4]), np.float32([11, 0.5, -1])),
        (np.int64([3, -2]), np.int64([30, 41])),
    ],
)
def test_pow_of_mixed_types(base, exponent):
    check_op("Pow", base, Fed(exponent))


@pytest.mark.parametrize("op", ["And", "Or", "Xor", "Equal"])
def test_logic(op):
    check_op(op, np.array([True, False]), Fed(np.array([[True], [False]])))


@pytest.mark.parametrize(("negative", "positive"), [(0, 0), (0, 1), (1, 0)])
def test_is_inf_by_sign(negative, positive):
    check_op("IsInf", SPECIAL, detect_negative=negative, detect_positive=positive)


def test_where_leaks_nothing_from_the_other_side():
    check_op("Where", np.array([[True], [False]]), Fed(SPECIAL), np.float32(2))


@pytest.mark.parametrize(("low", "high"), [(-1, 0.5), (None, 0.5), (0, None), (1, -1), (None, None)])
@pytest.mark.parametrize("given", [np.float32, lambda limit: Fed(np.float32(limit))])
def test_clip(low, high, given):
    check_op("Clip", floats(3, 5), *(None if limit is None else given(limit) for limit in (low, high)))


def test_clip_by_attributes():
    check_op("Clip", floats(3, 5), opset=10, max=0.25)


@pytest.mark.parametrize(
    ("x", "to"),
    [
        (SPECIAL, TensorProto.BOOL),
        (SPECIAL, TensorProto.FLOAT16),
        (SPECIAL[1:-2], TensorProto.INT64),
        (np.int32([-129, 200, 300]), TensorProto.INT8),
        (np.int64([2**32, 0, -1]), TensorProto.BOOL),
        (np.array([True, False]), TensorProto.FLOAT16),
    ],
)
def test_cast(x, to):
    check_op("Cast", x, to=to)


def test_cast_to_float16_rounds_inside_the_graph(tmp_path):
    model = parse("(float[2] x) => (y) { half = Cast<to = 10>(x) y = CastLike(half, x) }")
    encircle.convert(model, tmp_path / "m.tflite")
    assert run_litert(tmp_path / "m.tflite", {"x": np.float32([2049, 1e5])})[0].tolist() == [2048, np.inf]


@pytest.mark.parametrize(("to", "name"), [(TensorProto.STRING, "string"), (TensorProto.FLOAT8E5M2, "float8_e5m2")])
def test_cast_to_a_type_without_kernels_is_refused(to, name):
    assert f"cannot cast to {name}" in refusal(single("Cast", floats(2), to=to)[0])


def test_arithmetic_on_dynamic_dimensions_folds():
    model = parse(
        """(float[N,6] x) => (y) {
            shape = Shape(x) wider = Mul(shape, up) narrower = Div(wider, down) kept = Max(narrower, zero)
            y = Reshape(x, kept)
        }""",
        up=[2, 1],
        down=[1, 2],
        zero=0,
    )
    assert check(model, feeds_for(model, N=1), feeds_for(model, N=5)) == {"RESHAPE": 1}


@pytest.mark.parametrize("op", ["BitwiseAnd", "BitwiseOr", "BitwiseXor"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_bitwise(op, dtype):
    check_op(op, whole_range(dtype, 4, 1), Fed(whole_range(dtype, 6)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bitwise_not_and_mask(dtype):
    check_op("BitwiseNot", whole_range(dtype, 6))
    assert "SUM" not in check_op("BitwiseAnd", whole_range(dtype, 6), np.array(15, dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(("direction", "shift"), [("LEFT", np.left_shift), ("RIGHT", np.right_shift)])
def test_bit_shift(dtype, direction, shift, tmp_path):
    x, width = whole_range(dtype, 5, 1), np.iinfo(dtype).bits
    amounts = np.array([0, 3, width - 1, width, 100, -1]).astype(dtype)
    for given, y in ((Fed(amounts), amounts), (amounts[1], amounts[1])):
        model, feeds = single("BitShift", x, given, direction=direction, opset=28)
        encircle.convert(model, tmp_path / "m.tflite")
        np.testing.assert_array_equal(run_litert(tmp_path / "m.tflite", feeds)[0], shift(x, y), strict=True)


@pytest.mark.parametrize(
    ("x", "to"),
    [(SPECIAL, TensorProto.INT32), (np.int32([1 << 30, 0]), TensorProto.FLOAT), (np.int8([-1, 5]), TensorProto.UINT8)],
)
def test_bit_cast(x, to):
    check_op("BitCast", x, to=to, opset=26)


def test_bit_cast_of_float16_is_refused():
    assert "keep their bits" in refusal(single("BitCast", np.float16([1]), to=TensorProto.INT16, opset=26)[0])
