#!/usr/bin/env python3
"""What converting costs and how fast the result runs, as ratios within one run.

    benchmark.py models A.onnx [B.onnx ...]   time and memory against the floor; latency against onnxruntime
    benchmark.py verification MODEL.onnx ...  --verify against converting, then one load and run in each runtime
    benchmark.py scaling                      a graph of 5,000 nodes against one of 50,000
    benchmark.py large                        peak memory for 3 GiB of external weights (needs 6 GiB of disk)
    benchmark.py calibration MODEL.onnx ...   --quantize int8 on 32 samples against onnxruntime's quantize_static

The floor is a process that only loads and saves the file with onnx. Each conversion is a new process, so start-up
counts; `models` also shows it alone, on a model of four nodes. Inputs are read from a `data.npz` beside the model
(`in_0`, `in_1`, ...) if there is one, and are seeded otherwise. `calibration` needs real ones, in a `calibration.npz`.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

FLOOR = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"
PEER = """
import logging, sys, numpy, onnxruntime.quantization as q
logging.disable()
class Reader(q.CalibrationDataReader):
    rest = iter(sys.argv[3:])
    def get_next(self):
        return dict(numpy.load(path)) if (path := next(self.rest, None)) else None
q.quantize_static(sys.argv[1], sys.argv[2], Reader(), per_channel=True)
"""
RUN_SOURCE = """
import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))
"""
RUN_RESULT = """
import os, sys, numpy
from ai_edge_litert.interpreter import Interpreter
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
Interpreter(sys.argv[1]).get_signature_runner()(**numpy.load(sys.argv[2]))
"""
MIB = 2**20


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


def cost(*arguments: object, repeats: int = 3) -> Cost:
    """The best of some runs of Python with these arguments."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    costs = []
    for _ in range(repeats):
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, *map(str, arguments)], env=environment)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"failed: {arguments}")
        costs.append(Cost(time.perf_counter() - start, usage.ru_maxrss / 1024))
    return min(costs)


def converting(source: Path, output: Path, *flags: str, repeats: int = 3) -> Cost:
    return cost("-m", "encircle", "convert", source, "-o", output, "--quiet", *flags, repeats=repeats)


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Heavy work runs in a process of its own, as a child's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def feeds_of(source: Path) -> dict[str, Any]:
    import numpy as np
    import onnx

    graph = onnx.load(source, load_external_data=False).graph
    inputs = [value for value in graph.input if value.name not in {tensor.name for tensor in graph.initializer}]
    if (stored := source.with_name("data.npz")).exists():
        return {value.name: np.load(stored)[f"in_{place}"] for place, value in enumerate(inputs)}
    rng, feeds = np.random.default_rng(0), {}
    for value in inputs:
        declared = value.type.tensor_type
        numbers = rng.uniform(0, 2, [dim.dim_value or 1 for dim in declared.shape.dim])
        feeds[value.name] = numbers.astype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
    return feeds


def shape_flags(source: Path) -> list[str]:
    return [f"--input-shape={name}={','.join(map(str, array.shape))}" for name, array in feeds_of(source).items()]


def latency_ratio(source: Path, converted: Path) -> float:
    """The best latency of the file over that of its source, as `encircle bench` measures them."""
    import encircle

    ours, theirs = encircle.bench(converted, source=source, data=feeds_of(source)).to_dict()["rows"]
    return ours["latency"]["best"] / theirs["latency"]["best"]


def write_chain(path: Path, nodes: int) -> None:
    """Residual blocks of convolution, scale and activation, so that every pass has work to do."""
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper, save

    rng, steps, weights = np.random.default_rng(0), [], []
    for block in range(nodes // 4):
        x, w, s, conv, scaled, active = (f"{letter}{block}" for letter in "xwscma")
        weights += [
            numpy_helper.from_array(rng.random(shape, np.float32), name)
            for name, shape in ((w, (4, 4, 1, 1)), (s, (4, 1, 1)))
        ]
        steps += [helper.make_node("Conv", [x, w], [conv]), helper.make_node("Mul", [conv, s], [scaled])]
        steps += [helper.make_node("Tanh", [scaled], [active]), helper.make_node("Add", [x, active], [f"x{block + 1}"])]
    first, last = (helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, [1, 4, 8, 8]) for at in (0, nodes // 4))
    save(helper.make_model(helper.make_graph(steps, "chain", [first], [last], weights)), path)


def write_large(path: Path, layers: int = 48, width: int = 4096) -> None:
    """A stack of MatMul and Tanh with weights of 64 MiB each, and in `expected.npy` its result for an input of ones."""
    import numpy as np
    from onnx import TensorProto, helper, save

    rng, steps, weights, x = np.random.default_rng(0), [], [], np.ones((1, width), np.float32)
    with path.with_name("weights.bin").open("wb") as file:
        for layer in range(layers):
            array = (rng.random((width, width), np.float32) - 0.5) * (12 / width) ** 0.5
            tensor = TensorProto(
                name=f"w{layer}", dims=array.shape, data_type=TensorProto.FLOAT, data_location="EXTERNAL"
            )
            for key, value in (("location", "weights.bin"), ("offset", file.tell()), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            array.tofile(file)
            weights.append(tensor)
            steps.append(helper.make_node("MatMul", [f"x{layer}", tensor.name], [f"p{layer}"]))
            steps.append(helper.make_node("Tanh", [f"p{layer}"], [f"x{layer + 1}"]))
            x = np.tanh(x @ array)
    np.save(path.with_name("expected.npy"), x)
    first, last = (helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, [1, width]) for at in (0, layers))
    save(helper.make_model(helper.make_graph(steps, "large", [first], [last], weights)), path)


def largest_error(converted: Path) -> float:
    import numpy as np

    from encircle.runtimes.litert import LiteRT

    expected = np.load(converted.with_name("expected.npy"))
    [result] = LiteRT(xnnpack=True).execute(converted, [[np.ones_like(expected)]])
    return float(np.abs(result - expected).max() / np.abs(expected).max())


def models(sources: list[Path], folder: Path) -> None:
    output, tiny, ratios = folder / "out.tflite", folder / "tiny.onnx", []
    apart(write_chain, tiny, 4)
    ours, floor = converting(tiny, output), cost("-c", FLOOR, tiny, folder / "out.onnx")
    print(f"start-up: {ours.seconds:.2f} s, {ours.seconds / floor.seconds:.2f} x floor\n")
    print("| Model | Seconds | x floor | Peak MB | x floor | Latency x onnxruntime |\n|---|---|---|---|---|---|")
    for source in sources:
        floor = cost("-c", FLOOR, source, folder / "out.onnx")
        ours = converting(source, output, *apart(shape_flags, source))
        ratios.append(
            (ours.seconds / floor.seconds, ours.peak_mb / floor.peak_mb, apart(latency_ratio, source, output))
        )
        print(
            "| {} | {:.2f} | {time:.2f} | {:.0f} | {:.2f} | {:.2f} |".format(
                name_of(source), *ours, *ratios[-1][1:], time=ratios[-1][0]
            )
        )
    print(
        "| Geometric mean | | {:.2f} | | {:.2f} | {:.2f} |".format(
            *map(statistics.geometric_mean, zip(*ratios, strict=True))
        )
    )


def write_feeds(source: Path, path: Path) -> None:
    import numpy as np

    np.savez(path, **feeds_of(source))


def verification(sources: list[Path], folder: Path) -> None:
    output, feeds, ratios = folder / "out.tflite", folder / "feeds.npz", []
    print("| Model | Seconds with --verify | Converting and running both | Ratio |\n|---|---|---|---|")
    for source in sources:
        flags = apart(shape_flags, source)
        apart(write_feeds, source, feeds)
        parts = converting(source, output, *flags), cost("-c", RUN_SOURCE, source, feeds)
        least = sum(part.seconds for part in (*parts, cost("-c", RUN_RESULT, output, feeds)))
        ours = converting(source, output, *flags, "--verify", f"--data={feeds}").seconds
        ratios.append(ours / least)
        print(f"| {name_of(source)} | {ours:.2f} | {least:.2f} | {ratios[-1]:.2f} |")
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")


def scaling(folder: Path) -> None:
    costs = []
    for nodes in (5_000, 50_000):
        apart(write_chain, folder / "chain.onnx", nodes)
        costs.append(converting(folder / "chain.onnx", folder / "out.tflite"))
        print(f"{nodes} nodes: {costs[-1].seconds:.2f} s, {costs[-1].peak_mb:.0f} MB")
    print(f"time x {costs[1].seconds / costs[0].seconds:.1f}, memory x {costs[1].peak_mb / costs[0].peak_mb:.1f}")


def large(folder: Path) -> None:
    source, output = folder / "large.onnx", folder / "large.tflite"
    apart(write_large, source)
    seconds, peak_mb = converting(source, output, repeats=1)
    print(f"{output.stat().st_size / MIB:.0f} MiB written in {seconds:.1f} s with a peak of {peak_mb:.0f} MB")
    print(f"largest error on LiteRT, as a share of the largest value: {apart(largest_error, output):.1e}")


def write_samples(source: Path, folder: Path, count: int) -> None:
    """A file for each row of the `calibration.npz` beside the model. A model that keeps little would take longer."""
    import numpy as np

    folder.mkdir()
    columns = dict(np.load(source.with_name("calibration.npz")))
    for place in range(count):
        np.savez(folder / f"{place}.npz", **{name: rows[place % len(rows)][None] for name, rows in columns.items()})


def calibration(sources: list[Path], folder: Path) -> None:
    """The peak is that of the largest process, which for encircle may be the child that runs the model."""
    print(
        "| Model | Seconds | x onnxruntime | Peak MB | x onnxruntime | Peak with 10 x the samples |\n"
        + "|---" * 6
        + "|"
    )
    for place, source in enumerate(sources):
        few, many, flags = folder / f"few{place}", folder / f"many{place}", apart(shape_flags, source)
        apart(write_samples, source, few, 32)
        apart(write_samples, source, many, 320)
        quantizing = partial(converting, source, folder / "out.tflite", *flags, "--quantize=int8", repeats=1)
        rounds = [
            (
                quantizing(f"--calibration={few}"),
                cost("-c", PEER, source, folder / "out.onnx", *few.iterdir(), repeats=1),
            )
            for _ in range(2)
        ]
        (ours, peer), more = map(min, zip(*rounds, strict=True)), quantizing(f"--calibration={many}")
        figures = [f"{ours.seconds:.1f}", f"{ours.seconds / peer.seconds:.2f}", f"{ours.peak_mb:.0f}"]
        figures += [f"{ours.peak_mb / peer.peak_mb:.2f}", f"x {more.peak_mb / ours.peak_mb:.2f}"]
        print(f"| {name_of(source)} | {' | '.join(figures)} |")


def name_of(source: Path) -> str:
    return source.parent.name if source.stem == "model" else source.stem


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["models", "verification", "scaling", "large", "calibration"])
    parser.add_argument("sources", nargs="*", type=Path, metavar="MODEL.onnx")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if measure := {"models": models, "verification": verification, "calibration": calibration}.get(arguments.what):
            measure(arguments.sources or parser.error("name some models"), Path(folder))
        else:
            (scaling if arguments.what == "scaling" else large)(Path(folder))


if __name__ == "__main__":
    main()
