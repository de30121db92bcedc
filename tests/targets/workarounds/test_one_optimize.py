"""What the target `circle` keeps from ONE's importer and from the passes of O1."""

from typing import NamedTuple

import numpy as np
import pytest

import encircle
from helpers.checks import check, feeds_for, floats, load_litert, parse

CONSTANTS = {name: floats(*shape, seed=seed) for seed, (name, shape) in enumerate({
    "w": (4, 5), "v": (4, 5), "four": (4,), "single": (1,), "deep": (1, 1, 1), "wide": (1, 1, 5),
    "filters": (2, 2, 2, 2), "scales": (1, 2, 1, 1), "shifts": (1, 2, 1, 1),
}.items())}  # fmt: skip
CONSTANTS |= {"zeros": np.zeros((3, 4), np.float32), "ten": np.float32(10), "three": np.float32(3)}
CONSTANTS |= {"infinite": np.float32([-np.inf]), "empty": np.zeros((0, 2), np.float32)}
CONSTANTS |= {"low": np.float32(-1), "tiny": np.float32(0.01), "square": np.float32(2)}
CONSTANTS |= {"first": [0], "second": [1], "third": [2], "last": [-1], "image": [1, 2, 6, 6], "row": [1, -1]}
CONSTANTS |= {"channels": [0, 1, 0, 0, 0, 0, 0, 0], "twice": [1, 2], "steps": np.arange(24).reshape(2, 3, 2, 2)}


class Step(NamedTuple):
    """An operator of the file. Each operand is the step that makes it, the shape of a constant, or None."""

    kind: str
    operands: list
    shape: tuple

    def reads(self, kind):
        return any(isinstance(operand, Step) and operand.kind == kind for operand in self.operands)


def model_of(inputs, nodes):
    return parse(f"({inputs}) => (y) {{ {nodes} }}", **{name: x for name, x in CONSTANTS.items() if name in nodes})


def steps_of(inputs, nodes, folder, **options):
    """The operators of a file that gives onnxruntime's results."""
    model = model_of(inputs, nodes)
    check(model, feeds_for(model, N=3, M=2), suffix=".circle", **options)
    interpreter = load_litert(encircle.convert(model, folder / "m.circle", **options).output)
    shapes = {tensor["index"]: tuple(tensor["shape_signature"]) for tensor in interpreter.get_tensor_details()}
    made = shapes | {port["index"]: None for port in interpreter.get_input_details()}
    steps = []
    for op in interpreter._get_ops_details():
        steps.append(Step(op["op_name"], [made.get(index) for index in op["inputs"]], shapes[op["outputs"][0]]))
        made |= dict.fromkeys(op["outputs"], steps[-1])
    return steps


NORM = "m = ReduceMean(x, last) d = Sub(x, m) s = Pow(d, square) u = ReduceMean(s, last) r = Sqrt(u) e = Add(r, tiny)"
APART = {
    "two layers": ("float[2,3,4] x", "p = MatMul(x, w) q = MatMul(x, v) y = Add(p, q)", "ADD", "CONCATENATION"),
    "clamped scale": (
        "float[1,2,3,3] x",
        "t = ConvTranspose(x, filters) m = Mul(t, scales) r = Relu(m) a = Add(r, shifts) y = Concat<axis=0>(a, t)",
        "MUL",
        "CONCATENATION",
    ),
    "rounded quotient": ("float[40] x", "m = Mul(x, ten) d = Div(m, three) y = Floor(d)", "DIV", "CONCATENATION"),
    "padded channels": (
        "float[1,2,4,4] x",
        "r = Relu(x) p = Pad(r, channels, low) y = MaxPool<kernel_shape=[2,2]>(p)",
        "MAX_POOL_2D",
        "CONCATENATION",
    ),
    "transposed int64": (
        "int64[1,2,2,3] x, uint8[1] unquantizable",
        "t = Transpose<perm=[0,3,1,2]>(x) y = Add(t, steps)",
        "ADD",
        "CONCATENATION",
    ),
}


@pytest.mark.parametrize("case", APART)
def test_a_copy_keeps_operators_apart(case, tmp_path):
    inputs, nodes, reader, copy = APART[case]
    assert any(step.kind == reader and step.reads(copy) for step in steps_of(inputs, nodes, tmp_path))


def test_the_second_of_two_means_drops_its_axes(tmp_path):
    steps = steps_of("float[2,3,4] x", "m = ReduceMean(x, second) y = ReduceMean(m, third)", tmp_path)
    assert [step.shape for step in steps if step.kind == "MEAN"] == [(2, 1, 4), (2, 1)]


@pytest.mark.parametrize(
    ("inputs", "nodes", "kind"),
    [
        ("float[1,2,3,4] x", f"{NORM} y = Div(d, e)", "SQUARE"),
        ("float[1,4] x", "y = Add(x, zeros)", "ADD"),
        ("float[1] x", "y = Squeeze(x)", "SQUEEZE"),
        ("float[N,4] x", "y = Slice(x, first, last, first)", "STRIDED_SLICE"),
        ("float[N,4] x, float[5,4] u", "y = Gemm<transB=1>(x, u)", "FULLY_CONNECTED"),
        (
            "float[1,2,4,4] x",
            'y = Resize<nearest_mode="round_prefer_ceil">(x, "", "", image)',
            "RESIZE_NEAREST_NEIGHBOR",
        ),
    ],
)
def test_an_operator_is_spelled_otherwise(inputs, nodes, kind, tmp_path):
    steps = steps_of(inputs, nodes, tmp_path)
    assert not any(step.kind == kind and step.shape != (1,) for step in steps)


@pytest.mark.parametrize(
    ("inputs", "nodes", "shapes"),
    [
        ("float[3,4] x", "a = Add(x, four) p = MatMul(a, w) y = Concat<axis=1>(p, a)", [(1, 4)]),
        ("float[3,1] x", "a = Mul(x, four) y = MatMul(a, w)", [(1, 4)]),
        ("float[3,4] x", "a = Add(x, single) p = MatMul(a, w) y = Concat<axis=1>(p, a)", [()]),
        ("float[3,4] x", "p = MatMul(x, w) y = Add(p, wide)", [(1, 1, 5)]),
        ("float[3,4] x", "t = Transpose(x) y = Mul(t, deep)", [()]),
    ],
)
def test_no_constant_adds_axes_or_stands_as_a_vector_before_a_layer(inputs, nodes, shapes, tmp_path):
    steps = [step for step in steps_of(inputs, nodes, tmp_path) if step.kind in ("ADD", "MUL")]
    assert [step.operands[1] for step in steps] == shapes
    assert all(len(step.operands[0].shape) == len(step.shape) for step in steps if step.operands[0])


def test_a_bias_that_is_computed_is_added_apart(tmp_path):
    steps = steps_of("float[N,2,3,3] x, float[2] b", "y = Conv(x, filters, b)", tmp_path)
    assert [step.operands[2] for step in steps if step.kind == "CONV_2D"] == [(2,)]


@pytest.mark.parametrize("constant", ["four", "steps", "infinite", "empty"])
def test_a_constant_output_is_computed(constant, tmp_path):
    assert [step.kind for step in steps_of("float[1] x", f"y = Identity({constant})", tmp_path)] == ["CONCATENATION"]


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[2,N] x", "m = Max(x, low) y = Transpose(m)"),
        ("float[N,M] x", "m = Sub(x, ten) y = Concat<axis=1>(m, x)"),
        ("float[N,1] x", "t = Tile(x, twice) y = Reshape(t, row)"),
    ],
)
def test_a_guessed_dimension_is_forgotten_before_it_is_used(inputs, nodes, tmp_path):
    [forgetting] = [step for step in steps_of(inputs, nodes, tmp_path) if step.kind == "STRIDED_SLICE"]
    assert forgetting.operands[1].kind == "CONCATENATION"
    assert forgetting.operands[0].kind in ("MAXIMUM", "SUB", "TILE")


@pytest.mark.parametrize(
    "nodes",
    [
        "m = Max(x, low) c = Conv(m, filters) g = GlobalAveragePool(c) y = Flatten(g)",
        "m = Max(x, low) y = Concat<axis=0>(m, x)",
    ],
)
def test_a_guess_on_which_nothing_relies_costs_nothing(nodes, tmp_path):
    assert "STRIDED_SLICE" not in [step.kind for step in steps_of("float[N,2,3,3] x", nodes, tmp_path)]


@pytest.mark.parametrize(
    ("inputs", "nodes", "is_guarded"),
    [
        ("float[3,4] x, bool[3,1] m", "f = Cast<to=1>(m) h = Mul(x, f)", True),
        ("float[3,4] x", "h = Concat<axis=0>(zeros, x)", True),
        ("float[3,4] x", "h = Tanh(x)", False),
    ],
)
def test_a_flat_row_does_not_reach_the_root_of_a_layer_norm(inputs, nodes, is_guarded, tmp_path):
    steps = steps_of(inputs, f"{nodes} y = LayerNormalization<epsilon=1e-12>(h, four)", tmp_path)
    [root] = [step for step in steps if step.kind == "RSQRT"]
    assert root.operands[0].reads("SELECT_V2") == is_guarded
