"""The target tflite-2.14, on that runtime."""

import io

import numpy as np
import pytest

import encircle
from encircle.backends.flatbuffer.encode import write_graph
from encircle.backends.flatbuffer.runtime_versions import RELEASES, parsed
from encircle.backends.flatbuffer.schema import TFLITE
from encircle.targets.loading import load_target
from helpers.checks import assert_same, feeds_for, floats, parse, run_litert, run_onnx
from helpers.old_runtime import PYTHON, run_old
from helpers.operator_kinds import KINDS, fits_exactly, types_of
from helpers.operator_samples import expected, finish, graph_of, sample
from helpers.tflite_files import code, product_model, saved

pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="needs ./venv-setup.sh --with-old-runtime")
TARGET = load_target("tflite-2.14")


def check_old(model, folder, *feeds):
    path = encircle.convert(model, folder / "model.tflite", target="tflite-2.14").output
    feeds = feeds or [feeds_for(model)]
    for xnnpack in (True, False):
        for feed, got in zip(feeds, run_old(path, *(feed.values() for feed in feeds), xnnpack=xnnpack), strict=True):
            assert_same(got, run_onnx(model, feed))


def test_caps_and_releases_agree_with_each_other_and_the_runtime(tmp_path):
    listed = [(kind, version) for kind, version in RELEASES if kind in TARGET.operators]
    allowed = [(kind, version) for kind, version in listed if version <= TARGET.operators[kind].version]
    assert allowed == [each for each in listed if parsed(RELEASES[each]) <= (2, 14, 0)]
    model = product_model()
    model.operatorCodes += [code(kind, version=max(version, 1 + (kind == "BROADCAST_TO"))) for kind, version in allowed]
    run_old(saved(model, tmp_path / "m.tflite"))
    model.operatorCodes.append(code("FULLY_CONNECTED", version=TARGET.operators["FULLY_CONNECTED"].version + 1))
    with pytest.raises(RuntimeError, match="Didn't find op for builtin opcode 'FULLY_CONNECTED'"):
        run_old(saved(model, tmp_path / "m.tflite"))


@pytest.mark.parametrize("part", range(8))
def test_operators_in_many_types_and_ranks(part, tmp_path):
    samples = []
    for kind in KINDS[part::8]:
        dtypes = types_of(kind)
        ranked = [sample(kind, dtypes[0], rank) for rank in (3, 5, 6, 7, 9)]
        samples += ranked + [each for dtype in dtypes[1:] if fits_exactly(each := sample(kind, dtype), TARGET)]
    graph, feeds = graph_of(*samples)
    finish(graph, TARGET)
    write_graph(graph, file := io.BytesIO(), TFLITE)
    (tmp_path / "old.tflite").write_bytes(file.getvalue())
    [got] = run_old(tmp_path / "old.tflite", feeds.values(), xnnpack=False)
    assert_same(got, [result for each in samples for result in expected(each, tmp_path)])


@pytest.mark.parametrize("node", ["Transpose<perm=[0,1,3,2]>(c)", "Transpose<perm=[1,0,3,2]>(c)", "Conv(c, w)"])
@pytest.mark.parametrize("channels", [1, 2])
def test_empty_selection(node, channels, tmp_path):
    text = f"(float[3,{channels},4,5] x, bool[3] keep) => (y) {{ c = Compress<axis=0>(x, keep) y = {node} }}"
    feeds = [{"x": floats(3, channels, 4, 5), "keep": np.arange(3) < count} for count in (0, 2)]
    check_old(parse(text, w=floats(4, channels, 3, 3)), tmp_path, *feeds)


@pytest.mark.parametrize("nodes", ["y = ConstantOfShape(s)", "z = Neg(c) y = ScatterElements(z, i, c)"])
def test_empty_selection_is_filled(nodes, tmp_path):
    start = "c = Compress<axis=0>(x, keep) i = Compress<axis=0>(places, keep) s = Shape(c)"
    model = parse(f"(float[3,2] x, int64[3,2] places, bool[3] keep) => (y) {{ {start} {nodes} }}")
    feed = {"x": floats(3, 2), "places": np.array([[1, 0], [0, 1], [2, 2]])}
    check_old(model, tmp_path, *(feed | {"keep": np.arange(3) < count} for count in (0, 2)))


@pytest.mark.parametrize("mode", ["int8", "int16x8", "dynamic-int8", "float16"])
def test_quantized(mode, tmp_path):
    """Rows of very different sizes show a kernel that reads only the first of their scales."""
    nodes = "c = Conv(x, w) h = Div(c, two) s = Sigmoid(h) g = Div(c, s) f = Flatten(g) y = MatMul(f, m)"
    weights = {"w": floats(16, 8, 3, 3) / 16, "m": floats(64, 32) * np.linspace(0.1, 2, 32, dtype=np.float32)}
    model = parse(f"(float[1,8,4,4] x) => (y) {{ {nodes} }}", two=np.float32(2), **weights)
    feeds = feeds_for(model)
    calibration = feeds if mode in ("int8", "int16x8") else None
    report = encircle.convert(
        model, tmp_path / "m.tflite", target="tflite-2.14", quantize=mode, calibration=calibration
    )
    assert parsed(report.to_dict()["result"]["min_runtime_version"]) <= (2, 14, 0)
    [want] = run_onnx(model, feeds)
    for xnnpack in (True, False):
        [[got]] = run_old(report.output, feeds.values(), xnnpack=xnnpack)
        assert np.sum(want**2) > 10**2.5 * np.sum((got - want) ** 2)  # 25 dB


def test_loop_and_open_batch(tmp_path):
    text = "(float[5,N,4] x) => (y) { y = LSTM<hidden_size=3>(x, w, r) }"
    model = parse(text, w=floats(1, 12, 4), r=floats(1, 12, 3))
    check_old(model, tmp_path, feeds_for(model, N=3))


@pytest.mark.parametrize("dtype", ["int64", "bool", "uint8"])
def test_float16_beside_a_transpose_that_xnnpack_fails_on(dtype, tmp_path):
    model = parse(f"""(float16[n,6] x, {dtype}[4,6] z) => (y, whole, size, moved) {{
        y = Relu(x)  whole = Cast<to = 6>(x)  size = Shape(x)  moved = Transpose(z)
    }}""")
    feeds = {"x": np.float16(floats(3, 6) * 4), "z": np.eye(4, 6, dtype=dtype)}
    check_old(model, tmp_path, feeds)
    assert_same(run_litert(tmp_path / "model.tflite", feeds), run_onnx(model, feeds))
