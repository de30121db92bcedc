"""onnxruntime's fused layers and normalizations."""

import numpy as np
import pytest
from onnx import TensorProto

from helpers.checks import Fed, assert_same, check, floats, parse, refusal, run_onnx
from helpers.foreign_models import check_microsoft, converted_results, foreign, microsoft

X, GAMMA, BETA, BIAS = floats(2, 3, 8), *(floats(8, seed=seed) for seed in range(3))


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("Tanh", None), ("Sigmoid", None), ("LeakyRelu", [0.2]), ("Clip", [-1.0, 0.5]),
     ("HardSigmoid", [0.3, 0.4]), (None, None)],
)  # fmt: skip
def test_fused_conv(activation, parameters):
    arguments = floats(1, 4, 6, 6), floats(6, 2, 3, 3), floats(6), Fed(floats(1, 6, 3, 4))
    window = {"group": 2, "pads": [1, 1, 1, 1], "strides": [2, 1], "dilations": [1, 2], "kernel_shape": [3, 3]}
    check_microsoft("FusedConv", *arguments, activation=activation, activation_params=parameters, **window)


@pytest.mark.parametrize(
    ("activation", "names"),
    [("Relu", ""), ("Softplus", ""), ("Softsign", ""), ("Tanh", ""), ("Sigmoid", ""), ("Elu", "alpha"),
     ("LeakyRelu", "alpha"), ("ThresholdedRelu", "alpha"), ("Selu", "alpha gamma"), ("HardSigmoid", "alpha beta"),
     ("ScaledTanh", "alpha beta"), ("ParametricSoftplus", "alpha beta")],
)  # fmt: skip
def test_fused_gemm(activation, names):
    attributes = {f"activation_{name}": 0.3 + index for index, name in enumerate(names.split())}
    attributes |= {"alpha": 0.5, "beta": 2.0, "transA": 1, "transB": 1}
    check_microsoft("FusedGemm", floats(4, 3), floats(5, 4), floats(5), activation=activation, **attributes)


@pytest.mark.parametrize(
    ("left", "right", "attributes"),
    [
        ((2, 4, 3), (5, 4), {"transA": 1, "transB": 1, "alpha": 0.3}),
        ((3, 2, 6, 4), (4, 2, 6, 5), {"transBatchA": 1, "transBatchB": 1}),
        ((4, 2, 3), (5, 2, 4), {"transBatchA": 1, "transBatchB": 1, "transA": 1, "transB": 1}),
        ((4,), (2, 4, 3), {}),
    ],
)
def test_fused_matmul(left, right, attributes):
    check_microsoft("FusedMatMul", floats(*left), Fed(floats(*right)), **attributes)


@pytest.mark.parametrize(
    ("op_type", "more", "attributes"),
    [("Gelu", [], {}), ("BiasGelu", [BIAS], {}), ("FastGelu", [], {}), ("FastGelu", [BIAS], {}), ("QuickGelu", [], {}),
     ("QuickGelu", [], {"alpha": 1.0}), ("TransposeMatMul", [floats(4, 8)], {"transB": 1}),
     ("Trilu", [], {"upper": 0})],
)  # fmt: skip
def test_small_operators(op_type, more, attributes):
    check_microsoft(op_type, X, *more, **attributes)


@pytest.mark.parametrize(
    ("op_type", "arguments", "spelled_out"),
    [
        ("BiasAdd", [BIAS, X], "s = Add(x0, c0) y = Add(s, c1)"),
        ("BiasSplitGelu", [BIAS], "s = Add(x0, c0) l, r = Split<axis=2, num_outputs=2>(s) g = Gelu(r) y = Mul(l, g)"),
        ("GemmFastGelu", [floats(8, 8), BIAS], 'p = MatMul(x0, c0) s = Add(p, c1) y = Gelu<approximate="tanh">(s)'),
    ],
)
def test_what_onnxruntime_runs_only_on_gpus(op_type, arguments, spelled_out, tmp_path):
    model, feeds = microsoft(op_type, X, *arguments)
    plain = parse(f"(float[2,3,8] x0) => (y) {{ {spelled_out} }}", **{f"c{n}": c for n, c in enumerate(arguments)})
    assert_same(converted_results(model, feeds, tmp_path), run_onnx(plain, feeds))


def test_copies_of_standard_operators():
    check_microsoft("GridSample", floats(1, 2, 4, 4), Fed(floats(1, 3, 3, 2)), padding_mode="border")
    pixels = np.random.default_rng(0).integers(0, 255, (1, 6, 6, 3), np.uint8)
    check_microsoft("NhwcMaxPool", pixels, kernel_shape=[3, 3], strides=[2, 2], types=[TensorProto.UINT8])


@pytest.mark.parametrize("axis", [-1, 1])
def test_simplified_layer_normalization(axis):
    check(*foreign("SimplifiedLayerNormalization", X, floats(*X.shape[axis:]), axis=axis, epsilon=0.1, outputs=2))


@pytest.mark.parametrize("skip", [floats(2, 3, 8, seed=1), floats(1, 3, 8), floats(3, 8)])
@pytest.mark.parametrize(
    ("op_type", "more"),
    [("SkipLayerNormalization", []), ("SkipLayerNormalization", [BETA, BIAS]), ("SkipSimplifiedLayerNormalization", []),
     ("SkipSimplifiedLayerNormalization", [BIAS])],
)  # fmt: skip
def test_skip_normalizations(op_type, more, skip):
    check_microsoft(op_type, Fed(X, (0, 1)), Fed(skip), GAMMA, *more, epsilon=0.1, outputs=4)


@pytest.mark.parametrize("is_full", [False, True])
def test_embed_layer_normalization(is_full):
    ids, flags = np.int32([[1, 5, 2], [0, 3, 3]]), np.int32([[1, 1, 0], [1, 0, 0]])
    segment_ids, mask, position_ids = (Fed(x, (0, 1)) if is_full else None for x in (1 - flags, flags, ids // 2))
    tables = floats(6, 8), floats(4, 8), floats(2, 8) if is_full else None
    arguments = Fed(ids, (0, 1)), segment_ids, *tables, GAMMA, BETA, mask, position_ids
    check_microsoft("EmbedLayerNormalization", *arguments, outputs=3, types=[TensorProto.FLOAT, TensorProto.INT32])


def test_seeded_ids_lie_within_their_tables():
    ids = np.zeros((4, 4), np.int32)
    arguments = ids, Fed(ids), floats(6, 8), floats(4, 8), floats(2, 8), GAMMA, BETA
    check(*microsoft("EmbedLayerNormalization", *arguments, outputs=2, unused=[1]), verify=True)


@pytest.mark.parametrize(
    "made",
    [
        microsoft("FusedConv", floats(1, 2, 4, 4), floats(2, 2, 1, 1), dilations=[1]),
        microsoft("FusedGemm", floats(), floats(2, 2)),
        microsoft("Trilu", floats(3)),
        microsoft("MultiHeadAttention", floats(), X, X, floats(24), num_heads=2),
        microsoft("MultiHeadAttention", X, X, X, None, None, floats(1, 1, 1, 3, 3), num_heads=2),
        microsoft("RotaryEmbedding", X, np.int64([0]), floats(5, 4), floats(1, 5, 4)),
    ],
)
def test_a_wrong_shape_is_the_fault_of_the_model(made):
    assert "a bug in encircle" not in refusal(made[0])


def test_a_file_for_one_machine_is_refused_with_advice():
    assert "convert the original" in refusal(foreign("com.microsoft.nchwc::ReorderInput", floats(1, 8, 2, 2))[0])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([X, X], "its input 'gamma' is missing"), ([X, X, *[GAMMA] * 4], "inputs after the first 5")],
)
def test_a_wrong_number_of_inputs_is_refused(arguments, words):
    assert words in refusal(microsoft("SkipLayerNormalization", *arguments)[0])
