"""Operators on plain integers give onnxruntime's integers exactly."""

import ml_dtypes
import numpy as np
import pytest

import encircle
from helpers.checks import Fed, assert_same, check, check_op, floats, parse, refusal, run_litert, single

f32 = np.float32


def integers(dtype, *shape, seed=0):
    info = ml_dtypes.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(info.min, info.max + 1, shape).astype(dtype)


def scales(*shape):
    return floats(*shape, low=0.01, high=0.1)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_halves_round_to_even_and_the_ends_saturate(dtype):
    x = np.concatenate([np.arange(-20, 20) * 0.25, [1e9, -1e9]]).astype(f32)
    check_op("QuantizeLinear", x, f32(0.5), dtype(3))
    model = parse(
        "(float[42] x) => (y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }", s=f32(0.5), z=dtype(3)
    )
    check(model, {"x": x}, tolerance=0)


@pytest.mark.parametrize("feed", [np.asarray, Fed])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((1,), {}), ((5,), {}), ((4,), {"axis": -1}), ((3, 3, 4), {"block_size": 2})],
)
def test_granularities_with_constant_and_run_time_parameters(shape, attributes, feed):
    parameters = feed(scales(*shape)), feed(integers(np.uint8, *shape))
    check_op("QuantizeLinear", floats(3, 5, 4), *parameters, **attributes)
    check_op("DequantizeLinear", integers(np.uint8, 3, 5, 4), *parameters, **attributes)


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes", "stays_small"),
    [
        (np.int8, (), "", True),
        (np.int8, (6,), "<axis = 1>", True),
        (np.uint8, (6,), "<axis = 1>", True),
        (np.uint8, (16,), "<axis = 0>", True),
        (ml_dtypes.int4, (6,), "<axis = 1>", True),
        (ml_dtypes.uint4, (2, 6), "<axis = 0, block_size = 8>", False),
        (np.int16, (), "", False),
    ],
)
def test_quantized_weights_of_a_float_layer(dtype, shape, attributes, stays_small):
    text = f"(float[2,16] x) => (y) {{ w = DequantizeLinear{attributes}(q, s, z) y = MatMul(x, w) }}"
    operators = check(parse(text, q=integers(dtype, 16, 6), s=scales(*shape), z=integers(dtype, *shape)))
    assert operators["DEQUANTIZE"] == stays_small


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4, np.int8])
def test_constants_are_rounded_to_any_type(dtype):
    text = "(float[4,8] x) => (y) { q = QuantizeLinear(w, s, z) r = DequantizeLinear(q, s, z) y = Mul(x, r) }"
    check(parse(text, w=floats(4, 8) * 30, s=f32(0.1), z=np.zeros((), dtype)))


def test_four_bit_activations_are_held_in_bytes_and_small_floats_are_refused():
    text = "(float[40] x) => (y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    check(parse(text, s=f32(0.1), z=np.array(3, ml_dtypes.uint4)))
    assert "float8_e4m3fn" in refusal(parse(text, s=f32(0.1), z=np.zeros((), ml_dtypes.float8_e4m3fn)))


@pytest.mark.parametrize("x", [floats(3, 7), np.abs(floats(9)), -np.abs(floats(9)), np.zeros(4, f32)])
def test_dynamic_quantization(x):
    check_op("DynamicQuantizeLinear", x, outputs=3)


@pytest.mark.parametrize("terms", [8, 700, 20000])
@pytest.mark.parametrize("feed", [np.asarray, Fed])
def test_integer_matrix_products_are_exact_beyond_24_bits(terms, feed):
    x, w = integers(np.uint8, 2, 3, terms) | 0xC0, integers(np.uint8, terms, 4) | 0xC0
    check_op("MatMulInteger", x, feed(w), feed(np.uint8(1)), feed(np.arange(4, dtype=np.uint8)))


@pytest.mark.parametrize(("channels", "group"), [(4, 2), (128, 1)])
def test_integer_convolutions_are_exact_beyond_24_bits(channels, group):
    x, w = integers(np.uint8, 1, channels, 5, 5) | 0xC0, integers(np.uint8, 4, channels // group, 3, 3) | 0xC0
    check_op("ConvInteger", x, w, np.uint8(3), np.uint8(1), pads=[1, 0, 1, 2], group=group)


def test_a_sum_of_unknown_length_is_refused():
    model, _ = single("MatMulInteger", Fed(integers(np.uint8, 2, 3), (1,)), Fed(integers(np.uint8, 3, 2), (0,)))
    assert "--input-shape" in refusal(model)


@pytest.mark.parametrize(
    ("codes", "words", "attributes"),
    [
        (range(8), np.uint8([136, 198, 250]), "bits = 3"),
        ([[1, 31], [2, 0], [3, 16]], np.uint8([[65, 31], [12, 64]]), "bits = 5, axis = 0"),
        ([1, 2, 3, 255, 9], np.uint32([0xFF030201, 9]), "bits = 8"),
        ([0, 1, 2, 0, 1, 1, 2], np.uint8([102, 7]), "radix = 3, group_size = 5"),
    ],
)
def test_packing_and_unpacking(tmp_path, codes, words, attributes):
    """onnxruntime lacks both operators, so the words are worked out from the specification."""
    codes, code = np.uint8(codes), 2 if words.dtype == np.uint8 else 12
    text = f"""(uint8{list(codes.shape)} x) => (words, y) {{
        words = Pack<{attributes}, output_type = {code}>(x)  y = Unpack<{attributes}>(words, count)
    }}"""
    encircle.convert(parse(text, opset=29, count=len(codes)), tmp_path / "model.tflite")
    assert_same(run_litert(tmp_path / "model.tflite", {"x": codes}), [words, codes])
