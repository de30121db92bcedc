"""Files for microcontrollers have no form that CMSIS-NN gets wrong, and their arena holds its buffers.

CMSIS-NN is not installed, so each rule is held by the file's form, and the values on the reference kernels.
"""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import encircle
from encircle.analysis.kernel_memory import OWN_BYTES, Build, persistent_bytes, scratch_buffers
from encircle.backends.flatbuffer.arena import read_allocation
from encircle.backends.flatbuffer.schema import TFLITE, operator_names
from encircle.targets.loading import load_target
from helpers.checks import assert_same, feeds_for, floats, parse, run_micro, run_onnx
from helpers.micro import result_of, tables_of

runtime = pytest.importorskip("tflite_micro").runtime
FLOAT32 = schema.TensorType.FLOAT32


def converted(model, path, mode="int8", **options):
    calibration = {"quantize": mode, "calibration": feeds_for(model), "min_decibels": -100} if mode else {}
    return encircle.convert(model, path, **{"target": "micro"} | calibration | options)


def operators(path, *kinds):
    """The operands and the options of each operator of these kinds."""
    model = tables_of(path)
    names, [graph] = operator_names(TFLITE, model), model.subgraphs
    found = [op for op in graph.operators if names[op.opcodeIndex] in kinds]
    return [([graph.tensors[index] for index in op.inputs], op.builtinOptions) for op in found]


def assert_near(model, report):
    """The file runs in just its arena, and keeps 20 dB."""
    feeds = feeds_for(model)
    runtime.Interpreter.from_file(report.output, arena_size=result_of(report)["arena_bytes"])
    for got, want in zip(run_micro(report.output, list(feeds.values())), run_onnx(model, feeds), strict=True):
        assert np.sum(want**2) >= 100 * np.sum((got - want) ** 2)


FIVE_AXES = parse(
    """(float[2,3,4,5,5] x) => (y) {
        t = Transpose<perm=[1,0,2,4,3]>(x)  s = Tanh(t)  a = Max(t, s)  b = Min(a, t)
        m = MatMul(b, s)  f = MatMul(m, w)  p = Pad(f, pads)  y = Pad(p, pads, fill) }""",
    w=floats(5, 3),
    pads=[0, 1, 1, 1, 1, 1, 0, 1, 1, 1],
    fill=np.float32(2),
)


@pytest.mark.parametrize(
    ("target", "mode"), [("micro", None), ("micro", "int8"), ("micro", "int16x8"), ("ethos-u-cpu", "int8")]
)
def test_six_kernels_get_at_most_four_axes(tmp_path, target, mode):
    report = converted(FIVE_AXES, tmp_path / "m.tflite", mode, target=target)
    for kinds in ("TRANSPOSE", "MAXIMUM", "MINIMUM", "BATCH_MATMUL", "FULLY_CONNECTED CONV_2D", "PAD", "PADV2"):
        found = [operands[0] for operands, _ in operators(report.output, *kinds.split())]
        assert found
        assert all(len(x.shape) <= 4 and (x.type == FLOAT32) == (mode is None) for x in found), kinds
    assert_near(FIVE_AXES, report)


def test_a_channel_shuffle_of_a_quantized_source_stays_in_int8(tmp_path):
    model = parse(
        """(float[2,6,4,5] x) => (y) {
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
            g = Reshape(d, groups)  t = Transpose<perm=[0,2,1,3,4]>(g)  j = Reshape(t, joined)
            r = QuantizeLinear(j, s, z)  e = DequantizeLinear(r, s, z)
            m = Max(d, e)  n = QuantizeLinear(m, s, z)  y = DequantizeLinear(n, s, z) }""",
        groups=[2, 2, 3, 4, 5],
        joined=[2, 6, 4, 5],
        s=np.float32(0.03),
        z=np.int8(3),
    )
    report, feeds = converted(model, tmp_path / "m.tflite", None), feeds_for(model)
    [([x, _], _)] = operators(report.output, "TRANSPOSE")
    assert (x.type, len(x.shape)) == (schema.TensorType.INT8, 4)
    assert_same(run_micro(report.output, [feeds["x"]]), run_onnx(model, feeds))


def layer(shape, call, *weights):
    return parse(f"(float{list(shape)} x) => (y) {{ {call} }}", w=floats(*weights))


def is_ungrouped(operands, _):
    return operands[0].shape[3] == operands[1].shape[3]


def ends_with_its_row(operands, options):
    (_, height, width, _), taps = operands[0].shape, operands[1].shape[2]
    return height > 1 or (options.padding == schema.Padding.VALID and (width - taps) % options.strideW == 0)


def writes_whole_strides(operands, options):
    _, rows, columns, _ = operands[1].shape
    return options.padding == schema.Padding.VALID and rows >= options.strideH and columns >= options.strideW


def has_channel_scales(operands, _):
    return len(operands[1].quantization.scale) > 1


def has_axes(count):
    return lambda operands, _: len(operands[0].shape) == count


# The model, its options, the kind of operator that the file must have, and what holds for each of those.
CURES = {
    "int16_groups": (
        layer((1, 24, 5, 5), "y = Conv<group=12>(x, w)", 24, 2, 3, 3),
        {"mode": "int16x8"},
        "CONV_2D",
        is_ungrouped,
    ),
    "int16_by_channel": (
        layer((2, 3, 8), "m = MatMul(x, w)  y = Relu(m)", 8, 5),
        {"mode": "int16x8"},
        "CONV_2D",
        has_channel_scales,
    ),
    "int8_stacked_rows": (
        layer((2, 3, 8), "y = MatMul(x, w)", 8, 5),
        {"per_tensor": True},
        "FULLY_CONNECTED",
        has_axes(2),
    ),
    "one_unread": (layer((1, 4, 16), "y = Conv<strides=[2]>(x, w)", 3, 4, 3), {}, "CONV_2D", ends_with_its_row),
    "many_unread": (layer((1, 4, 19), "y = Conv<strides=[4]>(x, w)", 3, 4, 4), {}, "CONV_2D", ends_with_its_row),
    "padded_row": (
        layer((1, 4, 16), "y = Conv<strides=[2], pads=[1,2]>(x, w)", 3, 4, 5),
        {},
        "CONV_2D",
        ends_with_its_row,
    ),
    "padded_upsampling": (
        layer((1, 8, 5, 5), "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)", 8, 3, 4, 4),
        {},
        "TRANSPOSE_CONV",
        writes_whole_strides,
    ),
    "wide_upsampling": (
        layer((1, 8, 5, 5), "y = ConvTranspose<strides=[2,3]>(x, w)", 8, 3, 1, 2),
        {},
        "TRANSPOSE_CONV",
        writes_whole_strides,
    ),
    "int8_row_broadcast": (layer((2, 3, 4, 5), "y = Max(x, w)", 2, 3, 1, 1), {}, "MAXIMUM", has_axes(2)),
    "int8_long_transpose": (layer((9, 9400), "t = Transpose(x)  y = Add(t, w)", 1), {}, "TRANSPOSE", has_axes(3)),
}


@pytest.mark.parametrize("case", CURES)
def test_a_faulty_form_is_replaced_by_one_with_the_same_integers(tmp_path, case):
    model, options, kind, holds = CURES[case]
    cured = converted(model, tmp_path / "cured.tflite", **options)
    found = operators(cured.output, kind)
    assert found
    assert all(holds(*each) and each[0][1].type != FLOAT32 for each in found)
    assert_near(model, cured)

    rows = [f"{each}.wrong = []" for each in (kind, "FULLY_CONNECTED")]
    (trusting := tmp_path / "trusting.toml").write_text("\n".join(['extends = "micro"', "[operators]", *set(rows)]))
    faulty = converted(model, tmp_path / "faulty.tflite", target=trusting, **options)
    inputs = list(feeds_for(model).values())
    assert faulty.output.read_bytes() != cured.output.read_bytes()
    np.testing.assert_array_equal(run_micro(cured.output, inputs), run_micro(faulty.output, inputs))


@pytest.mark.parametrize("mode", [None, "int8"])
def test_a_vector_gets_a_second_axis_for_fully_connected(tmp_path, mode):
    model = layer((8,), "y = MatMul(x, w)", 8, 5)
    report = converted(model, tmp_path / "m.tflite", mode)
    [([x, *_], _)] = operators(report.output, "FULLY_CONNECTED")
    assert (len(x.shape), x.type == FLOAT32) == (2, mode is None)
    assert_near(model, report)


@pytest.mark.parametrize(
    ("mode", "classes", "in_float"),
    [("int8", 511, False), ("int8", 512, True), ("int8", 5000, True), ("int16x8", 4, True)],
)
def test_softmax_takes_a_flat_input(tmp_path, mode, classes, in_float):
    model = parse(f"(float[1,{classes}] x) => (y) {{ y = Softmax(x) }}")
    peaked = 12 * np.eye(1, classes, dtype=np.float32)
    report = converted(model, tmp_path / "m.tflite", mode, calibration={"x": peaked})
    [([x], _)] = operators(report.output, "SOFTMAX")
    assert (x.type == FLOAT32) == in_float == any("gets it wrong: SOFTMAX" in note for note in report.notes)
    for logits in (peaked, 0 * peaked):
        [got], [want] = run_micro(report.output, [logits]), run_onnx(model, {"x": logits})
        np.testing.assert_allclose(got, want, atol=0.01)


@pytest.mark.parametrize(
    ("dtype", "call", "kind", "scale"),
    [(np.int16, "Tanh", "TANH", 4), (np.int8, "Sigmoid", "LOGISTIC", 10), (np.int8, "Softmax", "SOFTMAX", 1e-9)],
)
def test_an_activation_with_an_extreme_scale_is_computed_in_float(tmp_path, dtype, call, kind, scale):
    model = parse(
        f"""(float[1,5] x) => (y) {{
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  a = {call}(d)
            r = QuantizeLinear(a, fine, z)  y = DequantizeLinear(r, fine, z) }}""",
        s=np.float32(scale),
        fine=np.float32(1 / np.iinfo(dtype).max),
        z=dtype(0),
    )
    report, x = converted(model, tmp_path / "m.tflite", None), scale * np.float32([[-2, -1, 0, 1, 2]])
    assert any(f"gets it wrong: {kind}" in note for note in report.notes)
    assert [operand.type for [operand], _ in operators(report.output, kind)] == [FLOAT32]
    np.testing.assert_allclose(run_micro(report.output, [x]), run_onnx(model, {"x": x}), atol=0.01)


@pytest.mark.parametrize("source", ["float", "int32", "int8"])
def test_no_cast_gives_truth_values(tmp_path, source):
    model = parse(f"({source}[2,3] x) => (y) {{ b = Cast<to=9>(x)  t = Transpose(b)  y = Not(t) }}")
    path, x = converted(model, tmp_path / "m.tflite", None).output, feeds_for(model)["x"]
    tables = tables_of(path)
    names, [graph] = operator_names(TFLITE, tables), tables.subgraphs
    casts = [graph.tensors[op.outputs[0]].type for op in graph.operators if names[op.opcodeIndex] == "CAST"]
    assert schema.TensorType.BOOL not in casts
    assert_same(run_micro(path, [x]), run_onnx(model, {"x": x}))


def test_an_int16_layer_that_multiplies_by_128_is_computed_in_float(tmp_path):
    model = parse(
        """(float[1,2] x) => (y) {
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  w = DequantizeLinear(codes, s)
            m = MatMul(d, w)  r = QuantizeLinear(m, fine, z)  y = DequantizeLinear(r, fine, z) }""",
        s=np.float32(1),
        fine=np.float32(1 / 128),
        z=np.int16(0),
        codes=np.int8([[1, 2], [-3, 4]]),
    )
    path, x = converted(model, tmp_path / "m.tflite", None).output, np.float32([[5, -7]])
    assert [operands[0].type for operands, _ in operators(path, "FULLY_CONNECTED")] == [FLOAT32]
    assert_same(run_micro(path, [x]), [np.float32([[26, -18]])])


def test_a_softmax_in_float_holds_its_row_once(tmp_path):
    report = converted(parse("(float[1,1000] x) => (y) { y = Softmax(x) }"), tmp_path / "m.tflite")
    assert result_of(report)["arena_bytes"] < 2 * 4000


def test_a_convolution_too_long_for_16_bits_is_computed_in_float(tmp_path):
    model = layer((1, 1, 66_000), "y = Conv<strides=[8]>(x, w)", 2, 1, 8)
    report = converted(model, tmp_path / "m.tflite")
    [([x, *_], _)] = operators(report.output, "CONV_2D")
    assert x.type == FLOAT32
    assert_near(model, report)


def test_an_npu_keeps_what_it_takes_and_its_cpu_gets_the_cures(tmp_path):
    model = parse(
        "(float[1,8,5,5] x) => (y) {"
        " t = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)  f = Flatten(t)  y = Softmax(f) }",
        w=floats(8, 6, 4, 4),
    )
    on_npu = converted(model, tmp_path / "npu.tflite", target="ethos-u55").output
    assert [x.type for [x], _ in operators(on_npu, "SOFTMAX")] == [schema.TensorType.INT8]
    assert [options.padding for _, options in operators(on_npu, "TRANSPOSE_CONV")] == [schema.Padding.SAME]

    (smaller := tmp_path / "npu.toml").write_text('extends = "ethos-u55"\n[operators]\nSOFTMAX = false\n')
    on_cpu = converted(model, tmp_path / "cpu.tflite", target=smaller).output
    assert [x.type for [x], _ in operators(on_cpu, "SOFTMAX")] == [FLOAT32]


# What the kernels asked for on an emulated Cortex-M4 and M55: their scratch buffers, and all that was then in use.
MEASURED = {
    "convolution": (layer((1, 6, 9, 9), "y = Conv(x, w)", 8, 6, 3, 3), "CONV_2D", [224], [256], 1652),
    "depthwise": (
        layer((1, 8, 9, 9), "y = Conv<group=8>(x, w)", 8, 1, 5, 5),
        "DEPTHWISE_CONV_2D",
        [400],
        [12400],
        13764,
    ),
    "one_row": (layer((1, 8, 30), "y = Conv<pads=[2,2]>(x, w)", 8, 8, 5), "CONV_2D", [160], [56], 1444),
    "many_channels": (
        layer((1, 32, 4, 4), "y = ConvTranspose<strides=[2,2]>(x, w)", 32, 8, 2, 2),
        "TRANSPOSE_CONV",
        [512, 1024],
        [512, 1024],
        3076,
    ),
}


@pytest.mark.parametrize("case", MEASURED)
def test_the_arena_holds_the_scratch_buffers(tmp_path, case):
    model, kind, on_m4, on_m55, used = MEASURED[case]
    report = converted(model, tmp_path / "m.tflite", channels_last=True, integer_io=True)
    [op] = [op for op in read_allocation(report.output).steps if op.kind == kind]
    assert (scratch_buffers(op, Build.DSP), scratch_buffers(op, Build.HELIUM)) == (on_m4, on_m55)
    assert used <= result_of(report)["arena_bytes"]


def test_helium_keeps_a_sum_for_each_row_of_weights(tmp_path):
    report = converted(layer((1, 8), "y = MatMul(x, w)", 8, 1000), tmp_path / "m.tflite", integer_io=True)
    [op] = read_allocation(report.output).steps
    assert persistent_bytes(op, Build.HELIUM) - persistent_bytes(op, Build.DSP) == 4000


@pytest.mark.parametrize(
    ("model", "mode"),
    [
        (
            layer(
                (2,), "  ".join(f"t{n + 1} = Sin(t{n})" for n in range(60)).replace("t0", "x") + "  y = Mul(t60, w)", 2
            ),
            None,
        ),
        (layer((1, 2), "m = MatMul(x, w)  y = ReduceMax(m)", 2, 1000), "int8"),
    ],
    ids=["many_small_tensors", "many_zero_points"],
)
def test_the_arena_holds_what_allocating_needs_for_a_moment(tmp_path, model, mode):
    assert_near(model, converted(model, tmp_path / "m.tflite", mode))


def test_the_needs_of_each_operator_are_known():
    assert load_target("micro").operators.keys() - OWN_BYTES.keys() == {"ADD_N", "SVDF"}
