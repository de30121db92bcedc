"""What the IR and the writer can hold beyond what a conversion makes, each run on a real consumer."""

import ml_dtypes
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.encode import write_graph, write_module
from encircle.backends.flatbuffer.schema import TFLITE
from encircle.errors import UnsupportedError
from encircle.ir import FLOAT32, INT8, Builder, Constant, Graph, Quantization, Value
from encircle.ir.graph import Blocks, Module
from encircle.ir.operators import version_of
from encircle.targets.loading import load_target
from helpers.checks import assert_same, floats, run_litert
from helpers.operator_samples import LITERT, finish, run

INT4 = np.dtype(ml_dtypes.int4)


def graph_on(x, compute):
    b = Builder(Graph())
    source = b.graph.add_input(x.dtype, x.shape)
    source.name, b.graph.output_names = "x", ["y"]
    b.graph.sink.set_inputs([compute(b, source)])
    return b.graph


def written(graph, folder):
    with (folder / "m.tflite").open("wb") as file:
        write_graph(graph, file, TFLITE)
    return folder / "m.tflite"


@pytest.mark.parametrize(("name", "suffix", "is_fused"), [("onert", ".circle", True), ("litert", ".tflite", False)])
def test_fused_operator_needs_only_a_row_and_a_decomposition(name, suffix, is_fused, tmp_path):
    x, gamma = floats(2, 3, 8), floats(8)
    graph = graph_on(x, lambda b, x: b.emit("RMS_NORM", x, b.constant(gamma, FLOAT32), epsilon=0.25))
    got = run(graph, {"x": x}, load_target(name), tmp_path)
    assert ("RMS_NORM" in [op.kind for op in graph.ops]) == is_fused
    assert_same(got, [x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.25) * gamma])


def spectrogram(x):
    """LiteRT registers this custom kernel by itself."""
    payload = bytes(flexbuffers.Dumps({"window_size": 8, "stride": 8, "magnitude_squared": True}))
    results = ((FLOAT32, (1, 2, 5)),)
    return graph_on(x, lambda b, x: b.emit("CUSTOM", x, name="AudioSpectrogram", payload=payload, results=results))


def test_custom_operator_reaches_its_kernel(tmp_path):
    x = floats(16, 1)
    want = np.abs(np.fft.rfft(x.reshape(1, 2, 8) * np.hanning(9)[:8])) ** 2
    assert_same(run_litert(written(spectrogram(x), tmp_path), {"x": x}), [want.astype(FLOAT32)])


def test_custom_operator_is_refused_by_a_target_that_does_not_list_it():
    with pytest.raises(UnsupportedError, match="has no CUSTOM"):
        finish(spectrogram(floats(16, 1)), LITERT)


def layer(x, codes, quantization):
    def compute(b, x):
        weights = b.constant(codes, codes.dtype)
        weights.quantization = quantization
        return b.emit("FULLY_CONNECTED", x, weights)

    return graph_on(x, compute)


@pytest.mark.parametrize(("dtype", "block"), [(INT8, None), (INT4, None), (INT4, 32)])
def test_small_weights(dtype, block, tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.integers(-7, 8, (6, 64))
    scales = rng.choice([0.25, 0.5, 1], (6, 64 // (block or 64))).astype(np.float16)
    by_rows = Quantization(tuple(scales[:, 0].tolist()), (0,) * 6, 0)
    quantization = Quantization((), (), blocks=Blocks(block, Constant.of(scales))) if block else by_rows
    # The kernel rounds its input to 8 bits, which leaves 0 and 1 as they are.
    x = rng.integers(0, 2, (1, 64)).astype(FLOAT32)
    graph = layer(x, codes.astype(dtype), quantization)
    path = written(graph, tmp_path)

    want = x @ (codes * scales.repeat(block or 64, 1)).T
    assert_same(run_litert(path, {"x": x}), [want.astype(FLOAT32)])
    assert max(blob.nbytes for blob in container.read(path)[2] if blob) == codes.size // (2 if dtype == INT4 else 1)
    assert version_of(graph.ops[0]) == 12  # older kernels read only the first scale


def test_entries_have_a_signature_each_and_share_weights(tmp_path):
    weights = floats(100, 80)
    shared, feeds = Constant.of(weights), {"prefill": floats(4, 80), "decode": floats(1, 80)}

    def product(b, x):
        return b.emit("FULLY_CONNECTED", x, Value.holding(shared))

    path = tmp_path / "m.tflite"
    with path.open("wb") as file:
        write_module(Module({name: graph_on(x, product) for name, x in feeds.items()}), file, TFLITE)
    assert path.stat().st_size < 1.1 * weights.nbytes
    interpreter = Interpreter(str(path))
    for name, x in feeds.items():
        assert_same([interpreter.get_signature_runner(name)(x=x)["y"]], [x @ weights.T])
