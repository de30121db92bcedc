"""The table `prefer`, and what the target `circle` does for ONE's importer and for one-quantize."""

import numpy as np
import pytest

import encircle
from helpers.checks import (
    assert_same,
    check,
    feeds_for,
    floats,
    load_litert,
    parse,
    refusal,
    run_litert,
    run_onert,
    run_onnx,
)

CONSTANTS = {"zero": 0, "one": 1, "first": [0], "second": [1], "two": [2], "back": [-1], "far": [-99], "row": [[1]]}
CONSTANTS |= {"w": floats(2, 2, 1, 1), "slopes": floats(3, 1), "margins": [1] * 10, "low": np.float32(-1e38)}


def model_of(inputs, nodes):
    return parse(f"({inputs}) => (y) {{ {nodes} }}", **CONSTANTS)


def stops(model, folder, **options):
    return [note for note in encircle.convert(model, folder / "m.circle", **options).notes if "will stop" in note]


AVOIDED = {
    "ARG_MIN": ("float[3,4] x", "y = ArgMin(x)"),
    "CEIL": ("float[3,4] x", "y = Ceil(x)"),
    "CUMSUM": ("int32[3,5] x", "y = CumSum(x, one)"),
    "DIV": ("int32[3,4] x", "t = Constant<value=int32{-3}>() y = Div(x, t)"),
    "FULLY_CONNECTED": ("float[3,4] x, float[5,4] v", "y = Gemm<transB=1>(x, v)"),
    "GREATER": ("int64[3,4] x", "y = Greater(x, one)"),
    "GREATER_EQUAL": ("int32[3,4] x, int32[4] z", "y = GreaterOrEqual(x, z)"),
    "MAXIMUM": ("int32[3,4] x, int32[4] z", "y = Max(x, z)"),
    "NEG": ("int64[3] x", "y = Neg(x)"),
    "NOT_EQUAL": ("bool[3,4] x, bool[4] z", "y = Xor(x, z)"),
    "POW": ("int32[3] x", "t = Constant<value=int32{5}>() y = Pow(x, t)"),
    "PRELU": ("float[2,3,4] x", "y = PRelu(x, slopes)"),
    "REDUCE_MIN": ("float[3,4] x", "y = ReduceMin(x, second)"),
    "REVERSE_V2": ("float[3,4] x", "y = Slice(x, back, far, second, back)"),
    "SCATTER_ND": ("float[3,4] x, float[1,4] u", 'y = ScatterND<reduction="add">(x, row, u)'),
    "STRIDED_SLICE": ("bool[3,5] x", "y = Slice(x, second, back, second)"),
    "SUM": ("int32[3,5] x", "y = ReduceSum(x, second)"),
    "TOPK_V2": ("float[3,7] x", "r = Round(x) values, y = TopK(r, two)"),
    "TRANSPOSE": ("int32[3,5] x", "y = Transpose(x)"),
}


@pytest.mark.parametrize("kind", AVOIDED)
def test_what_one_quantize_lacks_is_rewritten(kind, tmp_path):
    model = model_of(*AVOIDED[kind])
    assert kind not in check(model, suffix=".circle")
    assert not stops(model, tmp_path)


@pytest.mark.parametrize("kind", ["MAXIMUM", "SUM", "TRANSPOSE"])
def test_integers_stay_out_of_floats_and_still_run_on_onert(kind, tmp_path):
    pytest.importorskip("onert")
    model = model_of(*AVOIDED[kind])
    path, feeds = encircle.convert(model, tmp_path / "m.circle").output, feeds_for(model)
    assert {tensor["dtype"] for tensor in load_litert(path).get_tensor_details()} <= {np.int32, np.bool_}
    assert_same(run_onert(path, list(feeds.values())), run_onnx(model, feeds))


def casts_from_floats(model, folder):
    interpreter = load_litert(encircle.convert(model, folder / "m.circle").output)
    types = {tensor["index"]: tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    return [
        op for op in interpreter._get_ops_details() if (op["op_name"], types[op["inputs"][0]]) == ("CAST", np.float32)
    ]


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[3,7] x", "values, y = TopK(x, two)"),
        ("float[3,4] x, int64[1,1] i, float[1,4] u", "y = ScatterND(x, i, u)"),
        ("float[3,4] x, int64[2,4] i, float[2,4] u", 'y = ScatterElements<reduction="add">(x, i, u)'),
        ("float[3,4] x", "r = Round(x) y = Cast<to=9>(r)"),
        ("bool[3,4] x", "y = Transpose(x)"),
        ("bool[1] x", "y = Squeeze(x)"),
        ("float[3,40] x", "i = ArgMax<axis=1>(x) seven = Constant<value_int=7>() y = Div(i, seven)"),
    ],
)
def test_no_rewrite_casts_floats(inputs, nodes, tmp_path):
    model = model_of(inputs, nodes)
    feeds = feeds_for(model)
    check(model, feeds | {"i": feeds["i"] % 3} if "i" in feeds else feeds, suffix=".circle")
    assert not casts_from_floats(model, tmp_path)
    assert not stops(model, tmp_path)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("node", ["Div(x, z)", "Transpose(x)", "Slice(x, second, back, second)"])
def test_integers_are_exact_to_the_ends_of_their_type(node, dtype, tmp_path):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = np.array([1, least, most, least + 1, most // 3, least // 5, 2**31 - 1, -(2**31), 7, -7, 2, -2], dtype)
    model = model_of(f"{dtype}[12,12] x, {dtype}[12,1] z", f"y = {node}")
    operators = check(model, {"x": np.tile(numbers, (12, 1)), "z": numbers.reshape(12, 1)}, suffix=".circle")
    assert operators.keys().isdisjoint(["DIV", "FLOOR_DIV", "STRIDED_SLICE", "TRANSPOSE"])
    assert not casts_from_floats(model, tmp_path)
    assert not stops(model, tmp_path)


LOOP = 'y = Loop(three, "", x) <body = step (int64 i, bool go, float[3] v) => (go, u) { u = Ceil(v) }>'


@pytest.mark.parametrize(
    ("inputs", "nodes", "words"),
    [
        (
            "float[N] x",
            "y = Ceil(x)",
            "at input 'x': it takes no dynamic dimensions; fix the input sizes with --input-shape x=",
        ),
        ("uint8[3] x", "y = Cast<to=1>(x)", "at input 'x': it takes no uint8 inputs"),
        (
            "float[3] x",
            f"three = Constant<value_int=3>() {LOOP}",
            "Loop node that makes 'y': it takes no WHILE; --unroll",
        ),
        ("float[3] x", "y = Max(x, low)", "Max node that makes 'y': it takes no MAXIMUM with an infinite or huge"),
        ("float[3] x", "y = Cast<to=6>(x)", "Cast node that makes 'y': it takes no CAST from floats"),
        (
            "float[1] x, int64[1] n",
            "k = Abs(n) y = Expand(x, k)",
            "Expand node that makes 'y': it takes no output whose",
        ),
        ("float[1] x, int64[1] n", "k = Abs(n) e = Expand(x, k) y = ReduceSum(e)", "whose result may be empty"),
        (
            "float[1] x, int64[1] n",
            "k = Abs(n) c = ConstantOfShape<value=int32[1]{1}>(k) y = ReduceSum(c)",
            "BROADCAST_TO for int32",
        ),
        (
            "float[3] x, bool c",
            "y = If(c) <then_branch = t () => (p) { p = Sin(x) }, else_branch = e () => (q) { q = Cos(x) }>",
            "it takes no IF",
        ),
        ("float[300] x", "y, places = TopK(x, two)", "it takes no TOPK_V2; --outputs"),
        ("float[1,3,4] x, float[1,2,3] s", "y = NonMaxSuppression(x, s, two)", "no NON_MAX_SUPPRESSION_V4; --outputs"),
        ("float[1,2,3,3] x, float[1,2,2,2] g", "y = GridSample(x, g)", "it takes no CAST from floats"),
    ],
)
def test_the_summary_says_where_one_quantize_stops(inputs, nodes, words, tmp_path):
    model = model_of(inputs, nodes)
    [note] = stops(model, tmp_path)
    assert note.startswith("one-quantize will stop at ")
    assert words in note
    check(model, feeds_for(model, N=2), suffix=".circle")


@pytest.mark.parametrize(
    ("nodes", "start"),
    [
        ("y = Mod<fmod=1>(x, s)", "lose accuracy at Mod node"),
        ("q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) a = Add(d, d) y = QuantizeLinear(a, s)", "stop at"),
    ],
)
def test_the_summary_says_what_else_one_quantize_cannot_do(nodes, start, tmp_path):
    model = parse(f"(float[3] x) => (y) {{ {nodes} }}", s=np.float32(0.7))
    [note] = [note for note in encircle.convert(model, tmp_path / "m.circle").notes if "one-quantize" in note]
    assert note.startswith(f"one-quantize will {start}")


def test_unrolling_helps_as_the_note_says(tmp_path):
    assert not stops(model_of("float[3] x", f"three = Constant<value_int=3>() {LOOP}"), tmp_path, unroll=True)


def test_a_model_that_cannot_be_quantized_anyway_stays_lean():
    model = model_of("float[N] x", "y = Ceil(x)")
    assert check(model, feeds_for(model, N=2), suffix=".circle") == {"CEIL": 1}


def test_a_model_whose_output_size_depends_on_the_data_stays_lean():
    model = model_of("float[1] x, int64[1] n", "k = Abs(n) c = Ceil(x) y = Expand(c, k)")
    assert "CEIL" in check(model, suffix=".circle")


@pytest.mark.parametrize(
    ("text", "operators", "notes"),
    [
        ("prefer = false", {"CEIL", "TANH", "SIN"}, []),
        (
            '[prefer]\ntool = "npu-cc"\n[prefer.operators]\nTANH = false',
            {"NEG", "FLOOR", "MUL", "LOGISTIC", "SUB", "ADD", "DIV", "LESS", "SELECT_V2", "SIN"},
            [],
        ),
        (
            '[prefer]\ntool = "npu-cc"\n[prefer.operators]\nSIN = false',
            {"CEIL", "TANH", "SIN"},
            ["npu-cc will stop at Sin"],
        ),
        ("[operators]\nFLOOR = false", {"CEIL", "TANH", "SIN"}, ["one-quantize will stop at Ceil"]),
    ],
)
def test_a_target_file_has_its_own_preferences(text, operators, notes, tmp_path):
    (tmp_path / "own.toml").write_text(f'extends = "circle"\n{text}')
    model = model_of("float[3] x", "c = Ceil(x) t = Tanh(c) y = Sin(t)")
    assert check(model, suffix=".circle", target=tmp_path / "own.toml").keys() == operators
    assert [note.split(" node")[0] for note in stops(model, tmp_path, target=tmp_path / "own.toml")] == notes


def test_a_mistake_among_the_preferences_is_named(tmp_path):
    (tmp_path / "own.toml").write_text('extends = "circle"\n[prefer.operators]\nCEILING = false')
    message = refusal(model_of(*AVOIDED["CEIL"]), ".circle", target=tmp_path / "own.toml")
    assert "'prefer.operators.CEILING' is no builtin operator" in message


def assert_importable(model, folder):
    """TOPK_V2 has a constant k, and the first operand of a logical operator has the shape of its result."""
    interpreter = load_litert(encircle.convert(model, folder / "m.circle").output)
    operators = interpreter._get_ops_details()
    shapes = {tensor["index"]: list(tensor["shape_signature"]) for tensor in interpreter.get_tensor_details()}
    computed = {index for op in operators for index in op["outputs"]}
    assert all(op["inputs"][1] not in computed for op in operators if op["op_name"] == "TOPK_V2")
    logic = [op for op in operators if op["op_name"] in ("LOGICAL_AND", "LOGICAL_OR")]
    assert all(shapes[op["inputs"][0]] == shapes[op["outputs"][0]] for op in logic)


@pytest.mark.parametrize(
    ("shape", "count"),
    [("2,300", "k = Identity(n)"), ("2,L", "s = Shape<start=1>(x) k = Min(s, two)"), ("2,L", "k = Identity(n)")],
)
@pytest.mark.parametrize("dtype", ["float", "int32"])
def test_a_computed_count_of_top_k(dtype, shape, count, tmp_path):
    model = parse(f"({dtype}[{shape}] x, int64[1] n) => (y, i) {{ {count} y, i = TopK(x, k) }}", two=[2])
    assert_importable(model, tmp_path)
    check(
        model, *(feeds_for(model, L=length) | {"n": np.array([k])} for length, k in [(1, 1), (6, 4)]), suffix=".circle"
    )


@pytest.mark.parametrize("count", ["9", "N"])
def test_suppression_with_a_score_threshold(count, tmp_path):
    text = f"(float[1,{count},4] x, float[1,1,{count}] s) => (y) {{ y = NonMaxSuppression(x, s, most, half, half) }}"
    model = parse(text, most=[5], half=np.float32([0.5]))
    assert_importable(model, tmp_path)
    feeds = feeds_for(model, N=9)
    check(model, feeds, feeds | {"s": np.zeros_like(feeds["s"])}, suffix=".circle")


def test_sorting_a_selection_that_may_be_empty():
    nodes = "is = Greater(x, half) v = Compress<axis=0>(x, is) k = Shape(v) y, i = TopK(v, k)"
    model = parse(f"(float[6] x) => (y, i) {{ {nodes} }}", half=np.float32(0.5))
    check(model, {"x": floats(6, low=0, high=2)}, {"x": np.zeros(6, np.float32)}, suffix=".circle")


@pytest.mark.parametrize("operator", ["And", "Or"])
@pytest.mark.parametrize("other", ["3,4", "4"])
def test_logic_that_broadcasts_its_first_operand(operator, other, tmp_path):
    model = model_of(f"bool[3,1] x, bool[{other}] z", f"y = {operator}(x, z)")
    assert_importable(model, tmp_path)
    check(model, *(feeds_for(model, seed) for seed in range(3)), suffix=".circle")


@pytest.mark.parametrize("node", ["Max(x, z)", "Min(x, z)", "Exp(x)", "Elu(x)"])
def test_int8_operators_that_the_importer_lacks_stay_in_float(node, tmp_path):
    model = model_of("float[3,4] x, float[3,4] z", f"y = {node}")
    report = encircle.convert(model, tmp_path / "m.circle", quantize="int8", calibration=[feeds_for(model)])
    interpreter = load_litert(report.output)
    types = {tensor["index"]: tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    lacking = [op for op in interpreter._get_ops_details() if op["op_name"] in ("MAXIMUM", "MINIMUM", "EXP", "ELU")]
    assert [types[op["inputs"][0]] for op in lacking] == [np.float32]


def test_a_log_sum_exp_does_not_stop_one_quantize(tmp_path):
    model = model_of("float[5,2] x", "y = ReduceLogSumExp(x, second)")
    assert stops(model, tmp_path) == []
    x = np.float32([[1, 2], [0, -3], [500, 400], [-np.inf, -np.inf], [np.inf, 1]])
    [got], want = run_litert(tmp_path / "m.circle", {"x": x}), np.logaddexp(x[:, :1], x[:, 1:])
    np.testing.assert_allclose(got, np.nan_to_num(want), rtol=1e-5)  # ONE's ADD stops at the largest float.
