"""A file for micro has a memory plan, no PAD that it can do without, and nothing that the runtime never reads."""

import numpy as np
import onnx
import pytest

import encircle
from helpers.checks import assert_same, feeds_for, floats, load_litert, parse, run_litert, run_micro, run_onnx
from helpers.micro import assert_identical, for_micro, plain_target, result_of, seeded_inputs, tables_of

# The greedy planner puts the two widest tensors at the bottom, and then finds no gap for those between them.
NETWORK = parse(
    """(float[1,3,48,48] x) => (y) {
        a = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, wa, ba)
        b = Conv<group=8, pads=[1,1,1,1]>(a, wb, ba)
        r = Relu(b)
        c = Conv(r, wc)
        d = Conv<group=16, strides=[2,2], auto_pad="SAME_UPPER">(c, wd)
        y = Conv(d, we)
    }""",
    wa=floats(8, 3, 3, 3),
    ba=floats(8),
    wb=floats(8, 1, 3, 3),
    wc=floats(16, 8, 1, 1),
    wd=floats(16, 1, 3, 3),
    we=floats(16, 16, 1, 1),
)


def planned_end(path):
    """The end of the highest tensor, by the file's plan."""
    model = tables_of(path)
    [entry] = [entry for entry in model.metadata if entry.name == b"OfflineMemoryAllocation"]
    offsets = np.frombuffer(model.buffers[entry.buffer].data, "<i4")[3:]
    tensors = zip(model.subgraphs[0].tensors, offsets, strict=True)
    return max(offset + np.prod(tensor.shape) for tensor, offset in tensors if offset >= 0)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("lean"), onnx.ModelProto()
    model.CopyFrom(NETWORK)
    onnx.helper.set_model_props(model, {"author": "someone"})
    lean = for_micro(model, folder / "lean.tflite", verify=True)
    return lean, for_micro(model, folder / "plain.tflite", target=plain_target(folder), verify=True)


def test_the_plan_reaches_the_largest_live_set(converted):
    lean, plain = converted
    assert planned_end(lean.output) == 24 * 24 * (8 + 16)
    assert result_of(lean)["arena_bytes"] < result_of(plain)["arena_bytes"]
    assert_identical(lean.output, plain.output)


def test_what_the_runtime_never_reads_is_left_out(converted):
    lean, plain = converted
    model = tables_of(lean.output)
    tensors = model.subgraphs[0].tensors
    assert {tensor.name for tensor in tensors} == {b"x", b"y", None}
    assert not any(tensors[operator.inputs[2]].quantization for operator in model.subgraphs[0].operators)
    assert [entry.name for entry in model.metadata] == [b"OfflineMemoryAllocation"]
    assert not model.signatureDefs
    assert lean.output.stat().st_size < 0.7 * plain.output.stat().st_size


@pytest.mark.parametrize("xnnpack", [False, True])
def test_litert_still_runs_a_lean_file(converted, xnnpack):
    feeds = {"x": seeded_inputs(converted[0].output)[0]}
    [got], [want] = (run_litert(load_litert(each.output, xnnpack), feeds) for each in converted)
    np.testing.assert_allclose(got, want, atol=2 if xnnpack else 0)  # XNNPACK rounds in its own way.


def test_a_conversion_verifies_the_inner_tensors_in_spite_of_the_plan(converted):
    lean, plain = (each.to_dict()["verification"]["layers"] for each in converted)
    assert len(lean) > 1
    assert lean == plain


@pytest.mark.parametrize("target", [None, "micro"])
def test_a_finished_file_is_verified_on_its_outputs(converted, target):
    data = [feeds_for(NETWORK)]
    summary = encircle.verify(NETWORK, converted[0].output, target=target, data=data).summary()
    assert summary.startswith("verified on")
    assert "only the outputs are compared" in summary
    other = onnx.ModelProto()
    other.CopyFrom(NETWORK)
    other.graph.node[2].op_type = "Neg"
    with pytest.raises(encircle.ConversionError, match="'y'"):
        encircle.verify(other, converted[0].output, target=target, data=data)


def test_a_file_for_vela_keeps_all_and_has_no_plan(tmp_path):
    model = tables_of(for_micro(NETWORK, tmp_path / "npu.tflite", target="ethos-u55").output)
    tensors = model.subgraphs[0].tensors
    assert all(tensor.name and tensor.quantization for tensor in tensors)
    assert b"OfflineMemoryAllocation" not in [entry.name for entry in model.metadata]


def test_a_bias_with_one_scale_keeps_it(tmp_path):
    model = parse("(float[4,8] x) => (y) { y = Gemm(x, w, b) }", w=floats(8, 5), b=floats(5))
    lean = for_micro(model, tmp_path / "lean.tflite", per_tensor=True)
    plain = for_micro(model, tmp_path / "plain.tflite", per_tensor=True, target=plain_target(tmp_path))
    assert_identical(lean.output, plain.output)


def test_the_plan_holds_through_loops_and_reshapes(tmp_path):
    model = parse(
        """(float[4,6] x) => (float[24] y, float[4,6] z) {
            e = Exp(x)
            flat = Reshape(e, shape)
            last = Loop(turns, , flat) <body = body (int64 i, bool go, float[24] s) => (bool on, float[24] t) {
                on = Identity(go)
                a = Sin(s)
                b = Mul(a, flat)
                t = Add(b, s)
            }>
            y = Tanh(last)
            z = Sub(x, e)
        }""",
        shape=[24],
        turns=3,
    )
    report, feeds = encircle.convert(model, tmp_path / "loop.tflite", target="micro"), feeds_for(model)
    assert "WHILE" in result_of(report)["operators"]
    assert_same(run_micro(report.output, [feeds["x"]]), run_onnx(model, feeds))


def test_a_loop_may_swap_its_states(tmp_path):
    model = parse(
        """(float[8] x, float[8] z) => (float[8] y, float[8] v) {
            y, v = Loop(turns, , x, z) <body = body (int64 i, bool go, float[8] s, float[8] t)
                    => (bool on, float[8] p, float[8] q) { on = Identity(go)  p = Add(s, t)  q = Identity(s) }>
        }""",
        turns=4,
    )
    report, feeds = encircle.convert(model, tmp_path / "loop.tflite", target="micro"), feeds_for(model)
    assert_same(run_micro(report.output, list(feeds.values())), run_onnx(model, feeds))


def test_the_plan_leaves_room_for_a_large_scratch_buffer(tmp_path):
    model = parse(
        """(float[1,4,32,32] x) => (y) {
            a = Conv(x, wa)  r = Relu(a)  b = Conv<strides=[4,4]>(r, wb)  t = Tanh(b)
            y = ConvTranspose<strides=[2,2]>(t, wc)
        }""",
        wa=floats(24, 4, 1, 1),
        wb=floats(32, 24, 1, 1),
        wc=floats(32, 20, 2, 2),
    )
    lean = for_micro(model, tmp_path / "lean.tflite")
    plain = for_micro(model, tmp_path / "plain.tflite", target=plain_target(tmp_path))
    assert result_of(lean)["arena_bytes"] <= result_of(plain)["arena_bytes"]


@pytest.mark.parametrize(
    ("mode", "attributes", "weights"),
    [
        ("int8", "group=8, strides=[2,2], pads=[1,1,1,1]", (8, 1, 3, 3)),
        ("int16x8", "group=8, strides=[2,2], pads=[2,2,2,2]", (8, 1, 5, 5)),
        ("int8", "group=8, pads=[0,4,0,0], dilations=[1,2]", (8, 1, 1, 3)),
    ],
)
def test_a_wider_kernel_replaces_a_pad(tmp_path, mode, attributes, weights):
    model = parse(f"(float[1,8,12,16] x) => (y) {{ y = Conv<{attributes}>(x, w) }}", w=floats(*weights))
    lean = for_micro(model, tmp_path / "lean.tflite", mode)
    plain = for_micro(model, tmp_path / "plain.tflite", mode, target=plain_target(tmp_path))
    assert "PAD" in result_of(plain)["operators"]
    assert result_of(lean)["operators"] == {"DEPTHWISE_CONV_2D": 1}
    assert_identical(lean.output, plain.output)


def test_the_pad_of_a_grey_image_needs_no_reshapes(tmp_path):
    model = parse("(float[1,1,8,6] x) => (y) { y = Conv<strides=[2,2], pads=[1,2,1,0]>(x, w) }", w=floats(4, 1, 3, 3))
    report, feeds = for_micro(model, tmp_path / "grey.tflite", "float"), feeds_for(model)
    assert result_of(report)["operators"] == {"PAD": 1, "CONV_2D": 1}
    [got] = run_micro(report.output, [feeds["x"].transpose(0, 2, 3, 1)])
    assert_same([got.transpose(0, 3, 1, 2)], run_onnx(model, feeds))


@pytest.mark.parametrize("mode", ["float", "int8"])
def test_a_pad_at_the_peak_is_done_in_patches_where_a_wider_kernel_is_inexact_or_costly(tmp_path, mode):
    model = parse(
        "(float[1,16,64,64] x) => (y) { y = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w) }", w=floats(4, 16, 3, 3)
    )
    lean = for_micro(model, tmp_path / "lean.tflite", mode)
    plain = for_micro(model, tmp_path / "plain.tflite", mode, target=plain_target(tmp_path))
    assert result_of(lean)["multiply_adds"] == 32 * 32 * 4 * 16 * 9
    assert result_of(lean)["arena_bytes"] < 0.75 * result_of(plain)["arena_bytes"]
    assert_identical(lean.output, plain.output)
