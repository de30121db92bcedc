"""Models that come with small weights keep them small."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from helpers.checks import Fed, floats, parse, refusal
from helpers.foreign_models import microsoft
from helpers.small_weights import CONSUMERS, outcome, source_bytes

RNG = np.random.default_rng


def integers(dtype, *shape, seed=0):
    """Of int8 only half the range: without VNNI, onnxruntime's sums of larger products saturate."""
    info, part = ml_dtypes.iinfo(dtype), 2 if dtype == np.int8 else 1
    return RNG([seed, *shape]).integers(info.min // part, (info.max + 1) // part, shape).astype(dtype)


def signed_scales(*shape):
    """As onnxruntime makes them: of either sign, and 0 for a block of zeros."""
    return floats(*shape) / 16 * (floats(*shape, seed=1) < 2)


def n_bits(depth=128, width=96, bits=4, block=32, zero_points=None, extra=(), **attributes):
    count = -(-depth // block)
    zeros = {
        None: None,
        "packed": integers(np.uint8, width, -(-count * bits // 8)),
        "float": floats(width, count, low=0, high=2**bits - 1),
    }[zero_points]
    operands = integers(np.uint8, width, count, block * bits // 8), signed_scales(width, count), zeros, *extra
    sizes = {"K": depth, "N": width, "bits": bits, "block_size": block}
    return microsoft("MatMulNBits", floats(2, 3, depth) + 0.5, *operands, **sizes, **attributes)


@pytest.mark.parametrize("target", ["litert", "onert"])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"zero_points": "packed"},
        {"zero_points": "float", "block": 64},
        {"depth": 512, "block": 256, "accuracy_level": 4},
        {"depth": 100, "zero_points": "packed"},
        {"extra": (None, floats(96))},
        {"extra": (RNG(0).permutation(np.arange(128, dtype=np.int32) // 32),)},
    ],
)
def test_four_bits_stay_four_bits(attributes, target, tmp_path):
    model, feeds = n_bits(**attributes)
    result = outcome(model, feeds, tmp_path, target)
    assert result.decibels > 35
    assert result.weight_bytes < 1.25 * source_bytes(model)
    assert "round each row" in result.notes


@pytest.mark.parametrize(
    ("target", "attributes", "bytes_each", "cost"),
    [
        ("litert", {"block": 16}, 1.1, "rounded again, to int8"),
        ("onert", {"block": 16}, 1.1, "rounded again, to int8"),
        ("circle", {}, 1.1, "rounded again, to int8"),
        ("litert", {"bits": 2, "zero_points": "packed"}, 0.7, "round each row"),
        ("litert", {"bits": 8, "accuracy_level": 4}, 1.1, "rounded again, to int8"),
        ("onert", {"bits": 8, "accuracy_level": 4, "zero_points": "packed"}, 1.25, "round each row"),
        ("litert", {"bits": 8}, 2.1, "rounded to float16"),
    ],
)
def test_without_a_fast_kernel_the_next_form_is_taken_and_named(target, attributes, bytes_each, cost, tmp_path):
    result = outcome(*n_bits(**attributes), tmp_path, target)
    assert result.decibels > (60 if "float16" in cost else 32)
    assert result.weight_bytes < bytes_each * 128 * 96
    assert cost in result.notes


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zero_points", [None, "packed"])
def test_a_small_matrix_is_exact(bits, zero_points, tmp_path):
    assert outcome(*n_bits(80, 24, bits, 16, zero_points), tmp_path).decibels > 110


def test_blocks_of_uneven_membership(tmp_path):
    groups = RNG(0).integers(0, 2, 64).astype(np.int32)
    assert outcome(*n_bits(64, 24, zero_points="float", extra=(groups,)), tmp_path).decibels > 110


@pytest.mark.parametrize("factor", [1e-9, 1e7])
def test_scales_beyond_float16(factor, tmp_path):
    model, feeds = n_bits()
    scales = model.graph.initializer[1]
    scales.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scales) * np.float32(factor), scales.name))
    assert outcome(model, feeds, tmp_path).decibels > 32


@pytest.mark.parametrize(
    ("change", "complaint"), [({"K": 999}, "do not hold"), ({"N": 7}, "7 rows"), ({"block_size": 64}, "do not fit")]
)
def test_sizes_that_do_not_fit_are_refused(change, complaint):
    model, _ = n_bits()
    for attribute in model.graph.node[0].attribute:
        attribute.i = change.get(attribute.name, attribute.i)
    assert complaint in refusal(model)


@pytest.mark.parametrize("target", CONSUMERS)
@pytest.mark.parametrize(
    ("dtype", "bits", "block", "has_zero_points"),
    [
        (np.uint8, 4, 32, False),
        (np.uint8, 4, 32, True),
        (np.uint8, 8, 32, True),
        (ml_dtypes.int4, 4, 16, False),
        (ml_dtypes.uint4, 4, 64, True),
        (ml_dtypes.uint4, 4, 32, False),
    ],
)
def test_rows_of_blocks(dtype, bits, block, has_zero_points, target, tmp_path):
    per_element, count = (8 // bits if dtype == np.uint8 else 1), 128 // block
    zero_points = integers(dtype, 100, count // per_element, seed=1) if has_zero_points else None
    places = Fed(np.array([[3, -1, 0], [99, 3, 50]]))
    operands = integers(dtype, 100, 128 // per_element), places, signed_scales(100, count), zero_points
    model, feeds = microsoft("GatherBlockQuantized", *operands, bits=bits, block_size=block, opset=21)
    model.graph.initializer.append(numpy_helper.from_array(feeds.pop("x0"), "x0"))
    del model.graph.input[0]
    result = outcome(model, feeds, tmp_path, target)
    assert result.decibels > 60
    assert result.weight_bytes < (0.75 if bits == 4 and block > 16 and target != "circle" else 1.3) * 100 * 128


@pytest.mark.parametrize("target", ["litert", "onert"])
def test_an_embedding_and_a_tied_output_layer_share_their_blocks(target, tmp_path):
    text = """(int64[1,2] ids) => (float[1,2,500] y) {
        table = Reshape(w, shape)  rows = com.microsoft.GatherBlockQuantized<block_size = 32>(table, ids, s)
        y = com.microsoft.MatMulNBits<K = 64, N = 500, block_size = 32, bits = 4>(rows, w, s)
    }"""
    model = parse(text, w=integers(np.uint8, 500, 2, 16), s=signed_scales(500, 2), shape=np.array([500, 32]))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    result = outcome(model, None, tmp_path, target)
    assert result.decibels > 35
    assert result.weight_bytes < 1.15 * source_bytes(model)


@pytest.mark.parametrize("target", ["litert", "onert"])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("scales", ["blocks", "channels"])
def test_four_bits_behind_dequantize_linear(scales, dtype, target, tmp_path):
    shape, attributes = ((4, 96), "axis = 0, block_size = 32") if scales == "blocks" else ((96,), "axis = 1")
    text = f"(float[3,128] x) => (y) {{ w = DequantizeLinear<{attributes}>(q, s, z)  y = MatMul(x, w) }}"
    model = parse(text, q=integers(dtype, 128, 96), s=signed_scales(*shape), z=integers(dtype, *shape))
    result = outcome(model, None, tmp_path, target)
    assert result.decibels > 35
    assert result.weight_bytes < 0.72 * 128 * 96


@pytest.mark.parametrize("target", CONSUMERS)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_weights_of_eight_bits_alone_stay_so_and_exact(dtype, target, tmp_path):
    text = """(float[1,16,5,5] x, int64[3] ids) => (y, rows) {
        k = DequantizeLinear<axis = 0>(kq, s, z)  c = Conv<group = 2, strides = [2, 2]>(x, k)  f = Flatten(c)
        w = DequantizeLinear<axis = 1>(wq, s, z)  y = MatMul(f, w)
        codes = Gather(table, ids)  rows = DequantizeLinear(codes, step, zero)
    }"""
    weights = {"kq": integers(dtype, 64, 8, 3, 3), "wq": integers(dtype, 256, 64), "table": integers(dtype, 300, 40)}
    parameters = {"s": floats(64, low=0.01, high=0.02), "z": integers(dtype, 64), "step": np.float32(0.1)}
    model = parse(text, **weights, **parameters, zero=dtype(7))
    result = outcome(model, None, tmp_path, target)
    assert result.decibels > 110
    assert result.weight_bytes < 1.1 * source_bytes(model)


def test_float16_weights_stay_so_and_exact(tmp_path):
    text = """(int64[4] ids) => (y) {
        rows = Gather(table, ids)  wide = Cast<to = 1>(rows)  a, b = Split<axis = 1, num_outputs = 2>(w)
        joined = Concat<axis = 0>(a, b)  k = Cast<to = 1>(joined)  h = MatMul(wide, k)  back = Gemm<transB = 1>(h, k)
        scaled = Mul(back, factor)
        t = Cast<to = 1>(transposed)  y = MatMul(scaled, t)
    }"""
    table = floats(300, 64).astype(np.float16)
    model = parse(text, table=table, transposed=table.T, w=floats(32, 256).astype(np.float16), factor=np.float32(0.3))
    result = outcome(model, None, tmp_path)
    assert result.decibels > 110
    assert result.weight_bytes < table.nbytes + 2 * 2 * 32 * 256 + 100


def dynamic_layer(kind, w, scale, zero_point, shape, attributes=""):
    text = f"""(float{list(shape)} x) => (y) {{
        q, s, z = DynamicQuantizeLinear(x)  sums = {kind}Integer{attributes}(q, w, z, wz)  real = Cast<to = 1>(sums)
        scales = Mul(s, ws)  product = Mul(real, scales)  shifted = Add(product, bias)  y = Relu(shifted)
    }}"""
    return parse(text, w=w, ws=scale, wz=zero_point, bias=np.float32(0.5))


@pytest.mark.parametrize("target", CONSUMERS)
@pytest.mark.parametrize(
    ("kind", "w", "scale", "zero_point", "shape", "is_one_operator"),
    [
        ("MatMul", integers(np.int8, 80, 96), floats(96, low=0.01, high=0.1), np.zeros(96, np.int8), (2, 3, 80), True),
        ("MatMul", integers(np.int8, 80, 96), np.float32(0.1), np.int8(0), (3, 80), True),
        ("MatMul", integers(np.uint8, 80, 96), np.float32(0.1), np.uint8(128), (3, 80), True),
        ("MatMul", integers(np.uint8, 80, 96), floats(96) / 50, integers(np.uint8, 96), (3, 80), False),
        ("MatMul", integers(np.int8, 2, 80, 48), floats(2, 1, 48) / 50, np.int8(0), (2, 3, 80), False),
        ("Conv", integers(np.uint8, 48, 16, 3, 3), np.float32(0.01), np.uint8(128), (1, 16, 3, 3), True),
        ("Conv", integers(np.uint8, 48, 16, 9), floats(1, 48, 1) / 50, np.uint8(117), (2, 16, 12), False),
    ],
)
def test_dynamic_quantization(kind, w, scale, zero_point, shape, is_one_operator, target, tmp_path):
    result = outcome(dynamic_layer(kind, w, scale, zero_point, shape), None, tmp_path, target)
    assert result.decibels > 33
    assert result.weight_bytes < 1.5 * w.size
    assert "rounds a layer's whole input" in result.notes
    if is_one_operator and target == "litert":
        assert [kind for kind in result.operators.elements() if kind not in ("RESHAPE", "TRANSPOSE")] == [
            "CONV_2D" if kind == "Conv" else "FULLY_CONNECTED"
        ]


@pytest.mark.parametrize("is_reshaped", [False, True])
@pytest.mark.parametrize(
    ("kind", "w", "scale", "shape", "bias_shape"),
    [
        ("Conv", integers(np.uint8, 48, 16, 7), np.float32(0.001), (1, 16, 20), (1, 48, 1)),
        ("MatMul", integers(np.uint8, 80, 96), floats(96, low=0.001, high=0.002), (3, 80), (1, 96)),
    ],
)
def test_an_int32_bias_joins_its_layer(kind, w, scale, shape, bias_shape, is_reshaped, tmp_path):
    addition = "r = Reshape(steps, sizes)  total = Add(sums, r)" if is_reshaped else "total = Add(steps, sums)"
    text = f"""(float{list(shape)} x) => (y) {{
        q, s, z = DynamicQuantizeLinear(x)  sums = {kind}Integer(q, w, z, wz)
        unit = Mul(ws, s)  ratio = Div(bias, unit)  whole = Floor(ratio)  steps = Cast<to = 6>(whole)  {addition}
        real = Cast<to = 1>(total)  scales = Mul(s, ws)  y = Mul(real, scales)
    }}"""
    bias = floats(*bias_shape).ravel() if is_reshaped else floats(*bias_shape)
    model = parse(text, w=w, ws=scale, wz=np.uint8(128), bias=bias, sizes=np.int64(bias_shape))
    result = outcome(model, None, tmp_path)
    assert result.decibels > 33
    layers = [kind for kind in result.operators.elements() if kind not in ("RESHAPE", "TRANSPOSE")]
    assert layers == ["CONV_2D" if kind == "Conv" else "FULLY_CONNECTED"]


def test_a_bias_in_other_units_is_not_taken_for_the_layers_own(tmp_path):
    text = """(float[3,80] x) => (y) {
        q, s, z = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, z)
        unit = Mul(s, other)  ratio = Div(bias, unit)  whole = Floor(ratio)  steps = Cast<to = 6>(whole)
        total = Add(sums, steps)  real = Cast<to = 1>(total)  scales = Mul(s, ws)  y = Mul(real, scales)
    }"""
    model = parse(text, w=integers(np.int8, 80, 96), ws=np.float32(0.01), other=np.float32(0.001), bias=floats(96))
    assert outcome(model, None, tmp_path).decibels > 80


def test_sums_that_leave_the_model_stay_exact(tmp_path):
    model = dynamic_layer("MatMul", integers(np.int8, 80, 96), np.float32(0.1), np.int8(0), (3, 80))
    model.graph.output.append(helper.make_tensor_value_info("sums", onnx.TensorProto.INT32, None))
    del model.graph.output[0]
    assert outcome(model, None, tmp_path).decibels > 200


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_onnxruntimes_fused_forms(is_dynamic, tmp_path):
    rounding = "q, s, z = DynamicQuantizeLinear(x)" if is_dynamic else "q = QuantizeLinear(x, s, z)"
    text = f"""(float[3,80] x) => (float[3,96] y) {{
        {rounding}  y = com.microsoft.MatMulIntegerToFloat(q, w, s, ws, z, wz, bias)
    }}"""
    operands = {
        "w": integers(np.int8, 80, 96),
        "ws": floats(96) / 50,
        "wz": np.zeros(96, np.int8),
        "bias": floats(96),
    }
    model = parse(text, **operands, **{} if is_dynamic else {"s": np.float32(0.03), "z": np.uint8(120)})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert outcome(model, None, tmp_path).decibels > (33 if is_dynamic else 100)
    fused, feeds = microsoft("DynamicQuantizeMatMul", floats(3, 80), *operands.values())
    assert outcome(fused, feeds, tmp_path).decibels > 33
