"""A seed as a model with options, its comparison with the truth, and its reduction to the nodes at fault."""

import contextlib
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import helper

import encircle
import helpers.fuzz.control_steps  # noqa: F401 (registers them)
from encircle.modes import MODES
from helpers.fuzz import consumers, magnitudes
from helpers.fuzz.growing import Growing, Tensor
from helpers.fuzz.magnitude_steps import decide, masked_softmax, standardize
from helpers.fuzz.measure import Measured, Unfit
from helpers.fuzz.nodes import reads
from helpers.fuzz.steps import STEPS, arithmetic, composed_activation, conv, product
from helpers.quantized import to_floats, to_integers

SUFFIXES = {"litert": ".tflite", "circle": ".circle", "onert": ".circle", "gpu": ".tflite", "micro": ".tflite"}
_LAYERED = (conv, product, composed_activation, arithmetic, masked_softmax)
_FAVOURED_WEIGHT = 60
_FLAGS = ("integer_io", "per_tensor", "unroll")


@dataclass(frozen=True)
class Case:
    """The part of `graph` that leads to `outputs`, with the tensors in `cut` as inputs."""

    graph: Growing
    outputs: tuple
    target: str
    channels_last: bool
    xnnpack: bool
    cut: frozenset = frozenset()
    quantize: str | None = None
    flags: tuple = ()
    """The names of the switches that a calibrated mode gets."""

    def parts(self):
        """The nodes and the inputs."""
        needed, nodes = {tensor.name for tensor in self.outputs}, []
        for node in reversed(self.graph.nodes):
            if needed.intersection(node.output) - self.cut:
                nodes.insert(0, node)
                needed.update(reads(node))
        needed.difference_update(name for node in nodes for name in node.output)
        return nodes, [tensor for name, tensor in self.graph.named.items() if name in needed]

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
        """`micro` has no int64 at its edges, so its users give --int32."""
        int32 = self.target == "micro"

        def moved(array, source, destination):
            return np.moveaxis(array, source, destination) if self.channels_last and array.ndim in (4, 5) else array

        options = {"target": self.target, "channels_last": self.channels_last, "input_shapes": input_shapes}
        if self.quantize:
            options |= _quantizing(MODES[self.quantize], feeds, self.flags)
        feeds = [{name: moved(array, 1, -1) for name, array in feed.items()} for feed in feeds]
        if int32:
            feeds = [{name: _narrowed(array) for name, array in feed.items()} for feed in feeds]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model" + SUFFIXES[self.target])
            report = encircle.convert(self.model(), path, int32=int32, **options)
            runs = self._run(report, feeds)
        if int32:
            runs = [[got.astype(y.dtype) for got, y in zip(run, self.outputs, strict=True)] for run in runs]
        return [[moved(array, -1, 1) for array in run] for run in runs]

    def _run(self, report, feeds):
        """Quantized inputs and outputs are floats to the caller."""
        if "integer_io" not in self.flags:
            return consumers.run(self.target, report, feeds, self.xnnpack, len(self.outputs))
        ports = encircle.inspect(report.output)
        feeds = [{port["name"]: to_integers(feed[port["name"]], port) for port in ports["inputs"]} for feed in feeds]
        runs = consumers.run(self.target, report, feeds, self.xnnpack, len(self.outputs))
        return [list(map(to_floats, run, ports["outputs"])) for run in runs]

    def expected(self):
        """The measured outputs. What follows a cut is measured again, since the cut tensor is now exact."""
        if not self.cut:
            return self.outputs
        nodes, inputs = self.parts()
        named = {tensor.name: Tensor(tensor.name, list(map(Measured.given, tensor.values))) for tensor in inputs}
        for node in nodes:
            named = {tensor.name: tensor for tensor in self.graph.results(node, named)} | named
        return [named[tensor.name] for tensor in self.outputs]

    def check(self):
        """A quantized file only has to run, and to give the right types and shapes."""
        expected = self.expected()
        for size, results in enumerate(self.results()):
            for got, tensor in zip(results, expected, strict=True):
                if self.quantize:
                    assert (got.dtype, got.shape) == (tensor.dtype, tensor.values[size].shape)
                else:
                    tensor.measured[size].check(got)


def _quantizing(mode, feeds, flags):
    """The options for a mode. Any accuracy will do, except in `mixed`, which would then widen nothing."""
    has_bar = (mode.calibrates or mode.takes_gptq) and mode.name != "mixed"
    options = {"quantize": mode.name, "min_decibels": -1000 if has_bar else None}
    if mode.calibrates or mode.takes_gptq:
        options["calibration"] = feeds * 4  # Some are held out.
    return options | dict.fromkeys(flags if mode.calibrates else (), True)


def _narrowed(array):
    return array.astype(np.int32) if array.dtype == np.int64 else array


def case_to_quantize(seed, targets=("litert", "circle")):
    """Two graphs in three are mostly layers, clips, shifts and masks, which quantization folds into each other."""
    is_layered = seed % 3 > 0
    case = random_case(seed, targets, ordinary=is_layered, favoured=_LAYERED if is_layered else ())
    return replace(case, flags=tuple(flag for flag in _FLAGS if case.graph.chance(0.3)))


def random_case(seed, targets=("litert", "circle"), ordinary=False, favoured=()):
    """One graph in five has only numbers near 1, where the fewest nodes are unfit. With `ordinary`, all do."""
    g = Growing(seed, ordinary or seed % 5 == 0)
    _add_inputs(g, with_open_sizes=g.chance(0.3))
    if g.extreme(0.2):
        with contextlib.suppress(Unfit):
            standardize(g, g.tensors[0])
    wanted = g.randint(3, 20)
    for _ in range(10 * wanted):
        if len(g.nodes) < wanted:
            _grow(g, favoured)
    if g.chance(0.5):
        with contextlib.suppress(Unfit):
            decide(g, [tensor for tensor in g.tensors if tensor.dtype.kind == "f" and tensor.rank][-1])
    read = {name for node in g.nodes for name in reads(node)}
    made = [tensor for tensor in g.tensors if any(tensor.name in node.output for node in g.nodes)]
    outputs = [tensor for tensor in made if tensor.name not in read or g.chance(0.05)] or made[-1:]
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
        g.add_input(magnitudes.inputs(g, shapes))


def _grow(g, favoured):
    """Mostly from the newest tensor, which makes chains; else from any, which makes branches."""
    if g.nodes and g.chance(0.04):  # a common subexpression
        node, known = g.choice(g.nodes), g.named | g.constants
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        with contextlib.suppress(Unfit):
            g.add(node.op_type, *map(known.get, node.input), outputs=len(node.output), **attributes)
        return
    x = g.tensors[-1] if g.chance(0.75) else g.choice(g.tensors)
    fitting = {step: weight for step, weight, kinds, ranks in STEPS if x.dtype.kind in kinds and x.rank in ranks}
    fitting |= {step: _FAVOURED_WEIGHT for step in favoured if step in fitting}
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
    case = attempt(flags=())
    case = attempt(xnnpack=True)
    return attempt(target="litert")
