"""What most tests do: build a small ONNX model, convert it, run the file, and compare it with onnxruntime."""

import multiprocessing
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import helper, numpy_helper

import encircle
from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.describe import describe
from encircle.backends.flatbuffer.norms_as_builtins import spell_out_norms
from encircle.backends.flatbuffer.schema import TFLITE
from encircle.backends.flatbuffer.translate import translate
from encircle.driver.formats import target_for
from encircle.runtimes.compiled_model import Compiled, Session
from encircle.runtimes.selection import litert_for, runner_for

IR_VERSION = 10


def floats(*shape, seed=0, low=None, high=None):
    """Seeded float32 values: normal, or uniform between `low` and `high`."""
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.normal(size=shape) if low is None else rng.uniform(low, high, shape), np.float32)


def parse(text, opset=21, **constants):
    """A model from ONNX's text syntax, such as `(float[N,3] x) => (y) { y = Mul(x, w) }`, with named constants.

    An output without a type takes the one that it has.
    """
    model = onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}]> model {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return _with_output_types(model)


@dataclass
class Fed:
    """Marks an argument of `single` as a graph input. `dynamic_axes` are declared without a size."""

    array: np.ndarray
    dynamic_axes: tuple = ()


def single(op_type, *arguments, opset=21, outputs=1, **attributes):
    """A model of one node, and its feeds. The first argument and each `Fed` are inputs; None is an omitted one."""
    names = ["" if argument is None else f"x{place}" for place, argument in enumerate(arguments)]
    results = [f"y{place}" for place in range(outputs)]
    graph = helper.make_graph([helper.make_node(op_type, names, results, **attributes)], op_type, [], [])
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    feeds = {}
    for name, argument in zip(names, arguments, strict=True):
        if name == "x0" or isinstance(argument, Fed):
            fed = argument if isinstance(argument, Fed) else Fed(argument)
            array = feeds[name] = np.asarray(fed.array)
            shape = [None if axis in fed.dynamic_axes else size for axis, size in enumerate(array.shape)]
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
        elif name:
            graph.initializer.append(numpy_helper.from_array(np.asarray(argument), name))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=IR_VERSION)
    return _with_output_types(model), feeds


def _with_output_types(model):
    if all(output.HasField("type") for output in model.graph.output):
        return model
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    del bare.graph.output[:]
    inferred = onnx.shape_inference.infer_shapes(bare).graph
    types = {value.name: value.type.tensor_type.elem_type for value in [*inferred.input, *inferred.value_info]}
    for output in model.graph.output:
        if not output.HasField("type") and output.name in types:
            output.type.tensor_type.elem_type = types[output.name]
    return model


def feeds_for(model, seed=0, **sizes):
    """Seeded inputs: normal floats, integers from 0 to 2, and booleans. `sizes` fills named dimensions."""
    rng, feeds = np.random.default_rng(seed), {}
    held = {tensor.name for tensor in model.graph.initializer}
    for value in model.graph.input:
        if value.name not in held:
            declared = value.type.tensor_type
            dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
            shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in declared.shape.dim]
            numbers = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 3, shape)
            feeds[value.name] = np.asarray(numbers, dtype)
    return feeds


def run_onnx(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def as_tflite(path):
    """A copy of a .circle file under a TFLite header."""
    schema, model, buffers = container.read(Path(path))
    model, buffers = spell_out_norms(model, buffers, schema)
    twin = Path(path).with_suffix(".twin.tflite")
    with twin.open("wb") as file:
        container.write(file, TFLITE, translate(model, schema, TFLITE), buffers)
    return twin


def load_litert(path, xnnpack=True, threads=1):
    """An interpreter for a .tflite file, or for a .circle file, which always runs without XNNPACK."""
    if Path(path).suffix == ".circle":
        path, xnnpack = as_tflite(path), False
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(
        model_content=Path(path).read_bytes(), num_threads=threads, experimental_op_resolver_type=resolver
    )


def run_litert(interpreter, feeds):
    """Takes a path too. Inputs go by name, and outputs come in order."""
    if not isinstance(interpreter, Interpreter):
        interpreter = load_litert(interpreter)
    slots = interpreter.get_input_details()
    for slot in slots:
        if -1 in slot["shape_signature"]:
            interpreter.resize_tensor_input(slot["index"], feeds[slot["name"]].shape, strict=True)
    interpreter.allocate_tensors()
    for slot in slots:
        interpreter.set_tensor(slot["index"], np.array(feeds[slot["name"]], order="C"))
    interpreter.invoke()
    return [interpreter.get_tensor(slot["index"]) for slot in interpreter.get_output_details()]


def run_compiled(session, feeds, own_shapes=None):
    """Takes a path too. CompiledModel makes the buffers itself, but for the outputs in `own_shapes`."""
    if not isinstance(session, Session):
        session = Session(str(session))
    return session.run([np.asarray(feeds[name]) for name in session.signature.inputs], own_shapes or {})


def _infer_in_onert(path, inputs):
    import onert

    return onert.infer.session(path).infer(inputs)


def run_onert(path, inputs):
    """In a child process, since onert crashes on much that it does not support."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_infer_in_onert, str(path), [np.array(array, order="C") for array in inputs]).result()


def run_micro(path, inputs):
    """In a child process, since the interpreter aborts on what it does not support."""
    from tflite_micro.python.tflite_micro import runtime  # noqa: F401 (imported once, rather than in each child)

    count = len(load_litert(path).get_output_details())
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_infer_in_micro, path.read_bytes(), inputs, count).result()


def _infer_in_micro(model, inputs, count):
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(model, arena_size=1 << 26)
    for place, array in enumerate(inputs):
        interpreter.set_input(np.array(array, order="C"), place)
    interpreter.invoke()
    return [interpreter.get_output(place) for place in range(count)]


class Reader:
    """Calibration data as onnxruntime's quantizer takes it."""

    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def assert_same(got, want, tolerance=1e-5):
    """Equal types and shapes; equal integers; floats within `tolerance` of the largest value."""
    for actual, expected in zip(got, want, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
            np.testing.assert_allclose(actual, expected, rtol=10 * tolerance, atol=tolerance * scale + 1e-7)
        else:
            np.testing.assert_array_equal(actual, expected)


def check(model, *feeds, tolerance=1e-5, suffix=".tflite", **options):
    """Convert once, and compare LiteRT with onnxruntime on each of `feeds`. Returns the file's operator counts.

    A file for CompiledModel runs there too, and gets a buffer from the test only for outputs that the summary names.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model" + suffix)
        notes = "\n".join(encircle.convert(model, path, **options).notes)
        target = target_for(suffix, options.get("target"))
        interpreter = load_litert(path, litert_for(target).xnnpack)
        is_compiled = isinstance(runner_for(target), Compiled) and "route" not in options
        session = Session(str(path)) if is_compiled and "CompiledModel loads no" not in notes else None
        for feed in feeds or [feeds_for(model)]:
            expected = run_onnx(model, feed)
            assert_same(run_litert(interpreter, feed), expected, tolerance)
            if session and session.takes([np.asarray(feed[name]) for name in session.signature.inputs]):
                named = zip(session.signature.outputs, expected, strict=True)
                own = {name: y.shape for name, y in named if f"own buffer for output '{name}'" in notes}
                assert_same(run_compiled(session, feed, own), expected, tolerance)
        return Counter(describe(path)["operators"])


def check_op(op_type, *arguments, tolerance=1e-5, **keywords):
    """`check` for the model of `single`."""
    return check(*single(op_type, *arguments, **keywords), tolerance=tolerance)


def refusal(model, suffix=".tflite", **options):
    """The message with which a conversion is refused. It must be one line, and leave no output."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model" + suffix)
        try:
            encircle.convert(model, path, **options)
        except encircle.ConversionError as error:
            assert not path.exists()
            assert "\n" not in str(error)
            return str(error)
    raise AssertionError("the conversion was not refused")
