"""One operator of the IR with inputs of any type and rank, and running it on a target's real runtime."""

import io
from dataclasses import dataclass

import numpy as np

from encircle.backends.flatbuffer.encode import schema_of, write_graph
from encircle.driver.passes import STAGES, Context, run_passes
from encircle.ir import Builder, Graph
from encircle.ir.operators import OPERATORS
from encircle.ir.operators.elementwise import ARITHMETIC, COMPARISONS
from encircle.ir.operators.reductions import REDUCTIONS
from encircle.options import Options
from encircle.targets.loading import load_target
from helpers.checks import load_litert, run_litert, run_micro, run_onert
from helpers.gpu import left_to_cpu, run_gpu

SIZES = (2, 3, 2, 2, 3, 2, 2, 2, 2)
ON_POSITIVES = ("LOG", "SQRT", "RSQRT", "POW")


@dataclass
class Held:
    """Marks an operand as a constant."""

    array: np.ndarray


@dataclass
class Sample:
    kind: str
    operands: list
    attrs: dict

    @property
    def arrays(self):
        return [np.asarray(x.array if isinstance(x, Held) else x) for x in self.operands]


def numbers(rng, dtype, shape, *, small=False, positive=False):
    """No zeros. Integers cover their type, unless they are `small`."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.integers(0, 2, shape), dtype)
    signs = 1 if positive or dtype.kind == "u" else rng.choice([-1, 1], shape)
    if dtype.kind == "f":
        return np.asarray(rng.uniform(0.3, 3, shape) * signs, dtype)
    magnitudes = rng.integers(1, 6 if small else np.iinfo(dtype).max, shape, dtype, endpoint=True)
    shifts = rng.integers(0, 8 * dtype.itemsize, shape, dtype) * (rng.random(shape) < 0.5) * (not small)
    return np.asarray(np.maximum(magnitudes >> shifts, 1) * np.asarray(signs, dtype), dtype)


def sample(kind, dtype="float32", rank=3):
    rng, shape = np.random.default_rng(rank), SIZES[:rank]
    # Without a value rule, the reference is the kernel in float32.
    small = OPERATORS[kind].evaluate is None or kind in ("POW", "MEAN")

    def data(*sizes, **how):
        return numbers(rng, dtype, sizes, **{"small": small, "positive": kind in ON_POSITIVES} | how)

    def indices(places):
        return np.array(places, np.int32)

    even, odd = (tuple(size if axis % 2 == side else 1 for axis, size in enumerate(shape)) for side in (0, 1))
    x, image, last = data(*shape), data(1, 4, 5, 4), rank - 1
    window = {"padding": "SAME", "strides": (2, 1)}
    volume = {"padding": "SAME", "strides": (2, 1, 2)}
    paddings = {"paddings": ((1, 0), (0, 0), (0, 1), *((1, 1),) * 6)[:rank]}
    forms = {
        "ARG_MAX": lambda: ([x], {"axis": rank // 2}),
        "ARG_MIN": lambda: ([x], {"axis": last}),
        "AVERAGE_POOL_2D": lambda: ([image], window | {"window": (2, 2)}),
        "BATCH_MATMUL": lambda: ([x, data(*odd[:-2], 4, shape[-1])], {"adj_x": False, "adj_y": True}),
        "BROADCAST_TO": lambda: ([data(*even)], {"shape": shape}),
        "CONCATENATION": lambda: ([x, data(*shape)] * 6, {"axis": rank // 2}),
        "CONV_2D": lambda: (
            [image, Held(data(6, 3, 3, 2)), Held(data(6))],
            window | {"dilations": (1, 1), "activation": "RELU6"},
        ),
        "CONV_3D": lambda: (
            [data(2, 5, 3, 4, 2), Held(data(3, 2, 2, 2, 3)), Held(data(3))],
            volume | {"dilations": (1, 2, 1)},
        ),
        "CONV_3D_TRANSPOSE": lambda: (
            [data(1, 2, 3, 2, 2), Held(data(3, 2, 3, 3, 2)), Held(data(3))],
            volume | {"shape": (1, 4, 3, 4, 3)},
        ),
        "CUMSUM": lambda: ([x], {"axis": 1, "exclusive": rank % 2 == 1, "reverse": rank > 4}),
        "DEPTHWISE_CONV_2D": lambda: ([image, Held(data(1, 3, 3, 8)), Held(data(8))], window | {"dilations": (1, 1)}),
        "DEPTH_TO_SPACE": lambda: ([data(2, 2, 3, 8)], {"block_size": 2}),
        "DYNAMIC_UPDATE_SLICE": lambda: ([x, data(1, 2, *shape[2:]), indices([1, 1] + [0] * (rank - 2))], {}),
        "FULLY_CONNECTED": lambda: ([x, Held(data(5, shape[-1])), Held(data(5))], {"activation": "RELU"}),
        "GATHER": lambda: ([x, indices([1, 0, 1])], {"axis": rank // 2}),
        "GELU": lambda: ([x], {"approximate": rank > 3}),
        "LEAKY_RELU": lambda: ([x], {"alpha": 0.2}),
        "LOCAL_RESPONSE_NORMALIZATION": lambda: ([image], {"radius": 1, "bias": 1.0, "alpha": 0.1, "beta": 2.0}),
        "MAX_POOL_2D": lambda: ([image], window | {"window": (2, 2)}),
        "MIRROR_PAD": lambda: ([x], paddings | {"mode": "SYMMETRIC" if rank > 3 else "REFLECT"}),
        "PAD": lambda: ([x], paddings),
        "PADV2": lambda: ([x, Held(data())], paddings),
        "PRELU": lambda: ([x, Held(data(*even))], {}),
        "RANGE": lambda: ([np.array(end, dtype) for end in (1, 7, 2)], {"length": 3}),
        "RESHAPE": lambda: ([x], {"shape": shape[::-1]}),
        "RESIZE_BILINEAR": lambda: ([image], resizing(rank)),
        "RESIZE_NEAREST_NEIGHBOR": lambda: ([image], resizing(rank)),
        "REVERSE_SEQUENCE": lambda: ([x, indices([2, 3])], {"seq_dim": 1, "batch_dim": 0}),
        "REVERSE_V2": lambda: ([x], {"axes": (0, last)}),
        "SCATTER_ND": lambda: ([indices([[2], [0]]), x], {"shape": (3, *shape[1:])}),
        "SELECT_V2": lambda: ([numbers(rng, bool, even), x, data(*odd)], {}),
        "SLICE": lambda: ([x], {"begin": (1,) * rank, "size": (1,) * rank}),
        "SPACE_TO_DEPTH": lambda: ([data(2, 4, 6, 2)], {"block_size": 2}),
        "SPLIT": lambda: ([x], {"axis": 1, "count": 3}),
        "SPLIT_V": lambda: ([x], {"axis": 1, "sizes": (1, 2)}),
        "STRIDED_SLICE": lambda: ([x], {"begin": (1,) + (0,) * last, "end": shape, "strides": (1,) + (2,) * last}),
        "TILE": lambda: ([x], {"multiples": even}),
        "TOPK_V2": lambda: ([x], {"k": 2}),
        "TRANSPOSE": lambda: ([x], {"perm": tuple(reversed(range(rank)))}),
        "TRANSPOSE_CONV": lambda: (
            [image, Held(data(3, side := 2 if rank > 3 else 3, side, 4)), Held(data(3))],
            {"padding": "SAME", "strides": (2, 2), "shape": (1, 8, 10, 3)},
        ),
    }
    if kind in forms:
        return Sample(kind, *forms[kind]())
    if kind in REDUCTIONS:
        return Sample(kind, [x], {"axes": tuple(range(0, rank, 2)), "keep_dims": rank == 4})
    if kind.startswith("UNSORTED_SEGMENT"):
        return Sample(kind, [x, indices([1, 0])], {"count": 2})
    return Sample(kind, [data(*even), data(*odd)] if kind in ARITHMETIC or kind in COMPARISONS else [x], {})


def resizing(rank):
    return {"size": (7, 3), "align_corners": rank > 3, "half_pixel_centers": rank <= 3}


def graph_of(*samples):
    """The samples side by side, and their feeds."""
    b, feeds, outputs = Builder(Graph()), {}, []
    for each in samples:
        inputs = []
        for operand, array in zip(each.operands, each.arrays, strict=True):
            if isinstance(operand, Held):
                inputs.append(b.constant(array, array.dtype))
            else:
                inputs.append(b.graph.add_input(array.dtype, array.shape))
                inputs[-1].name = f"x{len(feeds)}"
                feeds[inputs[-1].name] = array
        outputs += b.emit_all(each.kind, *inputs, **each.attrs)
    b.graph.sink.set_inputs(outputs)
    b.graph.output_names = [f"y{place}" for place in range(len(outputs))]
    return b.graph, feeds


def expected(each, folder):
    graph, _ = graph_of(each)
    if evaluate := OPERATORS[each.kind].evaluate:
        with np.errstate(all="ignore"):
            results = evaluate(*each.arrays, **each.attrs)
    else:
        dtype = graph.outputs[0].dtype if each.kind != "WHERE" else None
        has_indices = dtype == np.int32 or dtype is None
        floats = [x.astype(np.float32) if x.dtype == dtype and not has_indices else x for x in each.arrays]
        results = run(*graph_of(Sample(each.kind, floats, each.attrs)), LITERT, folder)
    results = results if isinstance(results, list) else [results]
    return [np.asarray(result).astype(value.dtype) for result, value in zip(results, graph.outputs, strict=True)]


LITERT = load_target("litert")


def finish(graph, target):
    for stage in ("fit", "finish", "check"):
        run_passes(graph, STAGES[stage](graph, Context(Options(), target)))


def run(graph, feeds, target, folder):
    finish(graph, target)
    file = io.BytesIO()
    write_graph(graph, file, schema_of(target))
    path = folder / ("model.circle" if target.identifier == "CIR0" else "model.tflite")
    path.write_bytes(file.getvalue())
    if target.runtime == "litert":
        return run_litert(load_litert(path), feeds)
    if target.runtime == "gpu":
        results, declined = run_gpu(path, feeds.values())
        assert declined == left_to_cpu(graph.notes)
        return results
    results = {"onert": run_onert, "micro": run_micro}[target.runtime](path, list(feeds.values()))
    return [y.reshape(()) if value.rank == 0 else y for y, value in zip(results, graph.outputs, strict=True)]
