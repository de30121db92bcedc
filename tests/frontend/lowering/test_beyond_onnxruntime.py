"""Network operators in forms that onnxruntime does not run, against their definitions in NumPy."""

import numpy as np
import pytest

import encircle
from helpers.checks import Fed, assert_same, floats, run_litert, single


@pytest.fixture
def run(tmp_path):
    def convert_and_run(op_type, *arguments, **attributes):
        model, feeds = single(op_type, *arguments, opset=29, **attributes)
        encircle.convert(model, tmp_path / "model.tflite")
        return run_litert(tmp_path / "model.tflite", feeds)

    return convert_and_run


def test_space_to_depth_in_crd_order(run):
    x = floats(2, 3, 4, 6)
    want = x.reshape(2, 3, 2, 2, 3, 2).transpose(0, 1, 3, 5, 2, 4).reshape(2, 12, 2, 3)
    assert_same(run("SpaceToDepth", x, blocksize=2, mode="CRD"), [want])


def test_dilated_causal_conv(run):
    x, weights, past = floats(2, 3, 2), floats(3, 1, 3), floats(2, 3, 4)
    history = np.concatenate([past, x], 2)
    want = sum(weights[:, :, tap] * history[..., 2 * tap : 2 * tap + 2] for tap in range(3))
    got = run("CausalConvWithState", x, weights, None, Fed(past), dilation=2, outputs=2)
    assert_same(got, [want, history[..., 2:]])


def test_max_pool_with_dilated_same_padding(run):
    x = floats(1, 2, 6)
    padded = np.pad(x, [(0, 0), (0, 0), (2, 1)], constant_values=-np.inf)
    got = run("MaxPool", x, kernel_shape=[2], dilations=[3], auto_pad="SAME_LOWER")
    assert_same(got, [np.maximum(padded[..., :6], padded[..., 3:])])


def test_lrn_of_an_even_size(run):
    x = floats(2, 5, 3)
    sums = np.stack([np.square(x[:, max(channel - 1, 0) : channel + 3]).sum(1) for channel in range(5)], 1)
    assert_same(run("LRN", x, size=4, alpha=2.0), [x / (1 + sums / 2) ** 0.75])


def test_mean_variance_normalization_with_epsilon(run):
    x = floats(3, 4)
    assert_same(run("MeanVarianceNormalization", x, axes=[-1], epsilon=0.5), [((x.T - x.mean(1)) / (x.std(1) + 0.5)).T])


@pytest.mark.parametrize("shape", [(3,), (2, 4, 3)])
def test_gemm_at_any_rank(run, shape):
    x, weights, bias = floats(*shape), floats(5, 3), floats(5)
    assert_same(run("Gemm", x, weights, bias, transB=1), [x @ weights.T + bias])


@pytest.mark.parametrize("transposed", [0, 1])
def test_grouped_matmul(run, transposed):
    x, weights, bias, groups = floats(3, 4), floats(3, 4, 5), floats(3, 5), np.int64([[0, 2], [1, 1], [2, 0]])
    stored = weights.swapaxes(1, 2) if transposed else weights
    got = run("GroupedMatMul", Fed(x, (0,)), stored, Fed(groups, (0,)), bias, transB=transposed)
    assert_same(got, [np.einsum("mk,mskn->msn", x, weights[groups]) + bias[groups]])


def test_linear_attention_with_more_value_heads_and_all_states(run):
    query, key, value = floats(1, 3, 2, 4), floats(1, 3, 2, 4, seed=1), floats(1, 3, 4, 5)
    states = np.einsum("bthk,bthv->bthkv", key.repeat(2, 2), value).cumsum(1)
    output = np.einsum("bthk,bthkv->bthv", query.repeat(2, 2), states).reshape(1, 3, 20) / 2
    arguments = (Fed(x.reshape(1, 3, -1)) for x in (query, key, value))
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4}
    got = run("LinearAttention", *arguments, update_rule="linear", outputs=3, **heads)
    assert_same(got, [output, states[:, -1], states])
