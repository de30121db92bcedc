"""A seed as a model with options, its comparison with onnxruntime, and its reduction to the nodes at fault."""

import contextlib
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import helper

import encircle
import fuzz.control_steps  # noqa: F401 (registers them)
import gpu_support
from fuzz.growing import Growing, Unfit, reads
from fuzz.steps import STEPS
from support import assert_same, load_litert, run_litert, run_micro, run_onert, run_onnx

TOLERANCE = 1e-4
SUFFIXES = {"litert": ".tflite", "circle": ".circle", "onert": ".circle", "gpu": ".tflite", "micro": ".tflite"}
RUNNERS = {"onert": run_onert, "micro": run_micro}


@dataclass(frozen=True)
class Case:
    """The part of `graph` that leads to `outputs`, with the tensors in `cut` as inputs."""

    graph: Growing
    outputs: tuple
    target: str
    channels_last: bool
    xnnpack: bool
    cut: frozenset = frozenset()

    def parts(self):
        """The nodes and the inputs."""
        needed, nodes = {tensor.name for tensor in self.outputs}, []
        for node in reversed(self.graph.nodes):
            if needed.intersection(node.output) - self.cut:
                nodes.insert(0, node)
                needed.update(reads(node))
        needed.difference_update(name for node in nodes for name in node.output)
        return nodes, [tensor for tensor in self.graph.tensors if tensor.name in needed]

    def model(self):
        return self.graph.model(*self.parts(), [tensor.declared(shaped=False) for tensor in self.outputs])

    def feeds(self):
        inputs = self.parts()[1]
        return [{tensor.name: tensor.values[size] for tensor in inputs} for size in range(len(inputs[0].values))]

    def results(self):
        """What the converted file gives for each of the feeds. Only `litert` has to keep all sizes open."""
        feeds = self.feeds()
        try:
            return self._results(feeds, None)
        except encircle.ConversionError as error:
            if self.target == "litert" or "--input-shape" not in str(error):
                raise
        return [self._results([feed], {name: array.shape for name, array in feed.items()})[0] for feed in feeds]

    def _results(self, feeds, input_shapes):
        def moved(array, source, destination):
            return np.moveaxis(array, source, destination) if self.channels_last and array.ndim in (4, 5) else array

        options = {"target": self.target, "channels_last": self.channels_last, "input_shapes": input_shapes}
        feeds = [{name: moved(array, 1, -1) for name, array in feed.items()} for feed in feeds]
        with tempfile.TemporaryDirectory() as folder:
            report = encircle.convert(self.model(), Path(folder, "model" + SUFFIXES[self.target]), **options)
            path = report.output
            if self.target == "gpu":
                runs = [_on_gpu(report, feed) for feed in feeds]
            elif run := RUNNERS.get(self.target):
                runs = [run(path, list(feed.values())) for feed in feeds]
            else:
                interpreter = load_litert(path, self.xnnpack, threads=2)
                runs = [run_litert(interpreter, feed) for feed in feeds]
        return [[moved(array, -1, 1) for array in run] for run in runs]

    def check(self):
        for results, feed in zip(self.results(), self.feeds(), strict=True):
            assert_same(
                results, run_onnx(self.model(), feed), gpu_support.TOLERANCE if self.target == "gpu" else TOLERANCE
            )


def _on_gpu(report, feed):
    results, declined = gpu_support.run_gpu(report.output, feed.values())
    listed = gpu_support.left_to_cpu(report.notes)
    assert listed == declined, f"the summary leaves {listed} to the CPU, and the accelerator {declined}"
    return results


def random_case(seed, targets=("litert", "circle")):
    g = Growing(seed)
    _add_inputs(g, with_open_sizes=g.chance(0.3))
    wanted = g.randint(3, 20)
    for _ in range(10 * wanted):
        if len(g.nodes) < wanted:
            _grow(g)
    read = {name for node in g.nodes for name in reads(node)}
    made = [tensor for tensor in g.tensors if any(tensor.name in node.output for node in g.nodes)]
    outputs = [tensor for tensor in made if tensor.name not in read or g.chance(0.05)]
    return Case(g, tuple(outputs), g.choice(targets), channels_last=g.chance(0.25), xnnpack=g.chance(0.7))


def _add_inputs(g, with_open_sizes):
    """Sizes are often equal, so that a wrong order of axes shows in the values alone."""
    sizes = g.choice([[2], [3], [4], [2, 4], [1, 2, 3, 4, 5, 6], [3, 4, 6, 8]])
    shape = g.choices(sizes, k=g.choice([2, 3, 3, 4, 4, 4, 4, 4, 5]))
    shape[0] = g.choice([1, shape[0]])
    shapes = [shape]
    if with_open_sizes:
        opened = g.choice([[0], range(2, len(shape)), [0, *range(2, len(shape))], [g.randrange(len(shape))]])
        shapes.append([size + g.choice([1, 2, 5]) * (axis in opened) for axis, size in enumerate(shape)])
    for _ in range(g.choice([1, 1, 2])):
        g.add_input(shapes)


def _grow(g):
    """Mostly from the newest tensor, which makes chains; else from any, which makes branches."""
    if g.nodes and g.chance(0.04):  # a common subexpression
        node, known = g.choice(g.nodes), {tensor.name: tensor for tensor in g.tensors} | g.constants
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        with contextlib.suppress(Unfit):
            g.add(node.op_type, *map(known.get, node.input), outputs=len(node.output), **attributes)
        return
    x = g.tensors[-1] if g.chance(0.75) else g.choice(g.tensors)
    fitting = {step: weight for step, weight, kinds, ranks in STEPS if x.dtype.kind in kinds and x.rank in ranks}
    with contextlib.suppress(Unfit):
        g.choices(list(fitting), list(fitting.values()))[0](g, x)


def shrink(case, fails):
    """A case for which `fails` still holds, with fewer outputs, nodes and options."""
    singles = [node.output[0] for node in case.parts()[0] if len(node.output) == 1]
    inner = [tensor for tensor in case.graph.tensors if tensor.name in singles]
    case = next(filter(fails, (replace(case, outputs=(tensor,)) for tensor in inner)), case)

    def attempt(**changes):
        smaller = replace(case, **changes)
        return smaller if smaller != case and smaller.outputs and fails(smaller) else case

    for output in case.outputs:
        case = attempt(outputs=tuple(tensor for tensor in case.outputs if tensor is not output))
    for tensor in reversed(inner):
        if tensor not in case.outputs and any(tensor.name in reads(node) for node in case.parts()[0]):
            case = attempt(cut=case.cut | {tensor.name})
    case = attempt(channels_last=False)
    case = attempt(xnnpack=True)
    return attempt(target="litert")
