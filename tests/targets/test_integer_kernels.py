"""Each integer kernel that the targets for small devices list is right on their runtimes."""

import numpy as np
import pytest

from encircle.backends.flatbuffer.encode import write_graph
from encircle.backends.flatbuffer.schema import TFLITE
from encircle.driver.passes import Context, quantizing, run_passes
from encircle.ir.operators import OPERATORS
from encircle.options import Options
from encircle.targets.loading import load_target
from helpers.checks import run_micro
from helpers.old_runtime import PYTHON, run_old
from helpers.operator_kinds import KINDS
from helpers.operator_samples import expected, finish, graph_of, sample


@pytest.mark.parametrize(("mode", "dtype"), [("int8", "int8"), ("int16x8", "int16")])
@pytest.mark.parametrize("name", ["micro", "tflite-2.14"])
def test_listed_kernels(name, mode, dtype, tmp_path):
    if name == "micro":
        pytest.importorskip("tflite_micro")
    elif not PYTHON.exists():
        pytest.skip("needs ./venv-setup.sh --with-old-runtime")
    target, path = load_target(name), tmp_path / "kernels.tflite"
    kinds = [kind for kind in KINDS if OPERATORS[kind].scales and target.takes_quantized(kind, np.dtype(dtype))]
    kinds = [kind for kind in kinds if not (dtype == "int8" and kind.startswith("RELU"))]  # a grid does their work
    samples = [sample(kind, rank=rank) for kind in kinds for rank in (3, 5)]
    graph, feeds = graph_of(*samples)
    run_passes(graph, quantizing(graph, Context(Options(quantize=mode, calibration=feeds), target)))
    finish(graph, target)
    in_float = {"DEQUANTIZE", "RESHAPE", "RELU", "RELU6"}
    if (name, dtype) == ("micro", "int16"):
        in_float.add("SOFTMAX")  # CMSIS-NN gets it wrong in int16.
    assert {op.kind for op in graph.ops if op.output.dtype == np.float32} <= in_float
    with path.open("wb") as file:
        write_graph(graph, file, TFLITE)

    inputs = list(feeds.values())
    results = iter(run_micro(path, inputs) if name == "micro" else run_old(path, inputs, xnnpack=False)[0])
    for each in samples:
        for want, got in zip(expected(each, tmp_path), results, strict=False):
            assert np.sum(want**2) >= 100 * np.sum((got - want) ** 2), each.kind  # 20 dB
