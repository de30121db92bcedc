"""CompiledModel knows each output's size before the run, or the summary names the output. `check` holds it to that."""

import numpy as np
import pytest

import encircle
from encircle.driver import passes
from encircle.targets.workarounds import compiled_model
from helpers.checks import assert_same, check, feeds_for, floats, parse, run_compiled, run_onnx

NUMBERS = {f"k{number}": np.int64([number]) for number in (0, 1, 2, 3, 7)}


def notes_of(model, folder, **options):
    notes = encircle.convert(model, folder / "model.tflite", **options).notes
    return [note for note in notes if "CompiledModel" in note]


def check_without_own_buffers(model, folder, *feeds):
    assert not notes_of(model, folder)
    return check(model, *feeds)


@pytest.mark.parametrize(
    "size",
    [
        "s = Add(n, m)",
        "a = Sub(n, m) s = Max(a, k1)",
        "s = Min(n, k3)",
        "a = Mul(n, m) b = Add(a, k3) s = Div(b, k2)",
        "a = Div(n, m) s = Add(a, k1)",
        "a = Neg(n) b = Mod(a, k7) s = Add(b, m)",
        "a = Sub(n, m) b = Div(a, k2) s = Add(b, m)",
        "a = Sub(n, m) b = Abs(a) s = Add(b, k1)",
    ],
)
def test_arithmetic_on_sizes_is_known_before_the_run(size, tmp_path):
    nodes = f"n = Shape(x) m = Shape(z) {size} total = ReduceSum(x) y = Expand(total, s)"
    model = parse(f"(float[N] x, float[M] z) => (y) {{ {nodes} }}", **NUMBERS)
    sizes = [(1, 1), (9, 2), (2, 9), (14, 7), (3, 4)]
    check_without_own_buffers(model, tmp_path, *(feeds_for(model, N=n, M=m) for n, m in sizes))


@pytest.mark.parametrize(
    "attributes",
    [
        "strides=[2,2]",
        "strides=[1,1], pads=[1,0,2,1]",
        "strides=[2,2], pads=[0,1,1,1]",
        "strides=[3,2], output_padding=[2,1]",
        "strides=[1,2], pads=[1,1,1,1]",
        "strides=[5,5], output_padding=[1,0]",
        'strides=[2,1], auto_pad="SAME_UPPER"',
    ],
)
def test_transposed_convolution(attributes, tmp_path):
    text = f"(float[N,2,H,W] x) => (y) {{ y = ConvTranspose<{attributes}>(x, w, b) }}"
    model = parse(text, w=floats(2, 3, 3, 4), b=floats(3))
    check_without_own_buffers(model, tmp_path, feeds_for(model, N=2, H=3, W=5), feeds_for(model, N=1, H=6, W=2))


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Relu(x) a = Add(r, x) y, i = TopK(a, k2)",
        "n = Shape<start=1>(x) y, i = TopK<largest=0>(x, n)",
        "y = Shape(x)",
        "i = ArgMax<axis=1>(x) u = ReduceMin(x, k1) y = ScatterElements<axis=1>(x, i, u)",
        """s = Shape(x) n = Gather(s, k0) y = Loop(n, , x) <body = step (int64 i, bool go, float[N,M] h)
            => (bool again, float[N,M] next) {
                again = Identity(go) r = Shape<start=1>(x) e = Sub(r, k1) first = Slice(h, k0, e, k1)
                t = ReduceMax(first) next = Add(h, t) }>""",
    ],
)
def test_operators_that_litert_would_size_late(nodes, tmp_path):
    model = parse(f"(float[N,M] x) => (y) {{ {nodes} }}", **NUMBERS)
    check_without_own_buffers(model, tmp_path, *(feeds_for(model, N=n, M=m) for n, m in [(2, 5), (4, 3), (1, 9)]))


@pytest.mark.parametrize(
    "declared", ["float[2,3]", "float[N,3]", "int64[2]", "bool", "uint64[N]", "uint64", "double[2]"]
)
def test_output_that_is_an_input(declared):
    model = parse(f"({declared} x, float[2] z) => ({declared} x, y) {{ y = Neg(z) }}")
    check(model, feeds_for(model, seed=1, N=4))


def loop_until(condition, trips):
    body = f"""step (int64 i, bool go, int32 n, float[3] h) => (bool again, int32 m, float[3] next, float[3] row) {{
        m = Add(n, two) next = Add(h, x) row = Neg(next) {condition} }}"""
    nodes = f"last, z, y = Loop({trips}, , zero, x) <body = {body}>"
    numbers = {"zero": np.int32(0), "two": np.int32(2), "five": np.int64(5), "nine": np.float32(9)}
    return parse(f"(float[3] x) => (float[?,3] y, float[3] z) {{ {nodes} }}", one=np.int64(1), **numbers)


@pytest.mark.parametrize("trips", ["", "one", "five"])
@pytest.mark.parametrize("condition", ["f = Cast<to=1>(m) again = Less(f, nine)", "again = Less(i, one)"])
def test_loop_that_counters_end_has_fixed_results(condition, trips, tmp_path):
    check_without_own_buffers(loop_until(condition, trips), tmp_path)


def test_loop_that_the_data_end_keeps_its_condition(tmp_path):
    model = loop_until("t = ReduceMax<keepdims=0>(next) again = Less(t, nine)", "five")
    assert notes_of(model, tmp_path)
    check(model, {"x": np.float32([1, 2, 3])}, {"x": np.float32([0, 1, 0])})


def test_static_output_of_an_operator_that_is_sized_late(tmp_path):
    nodes = "i = NonZero(x) f = Cast<to=1>(i) s = ReduceSum<keepdims=0>(f, k1) y = Identity(s) k, j = TopK(x, k2)"
    check_without_own_buffers(parse(f"(float[5] x) => (y, k) {{ {nodes} }}", **NUMBERS), tmp_path)


def test_summary_names_the_flag_for_a_size_that_the_data_decide(tmp_path):
    model = parse("(float[2,5] x) => (y, z) { y = NonZero(x) z = Neg(x) }")
    [note] = notes_of(model, tmp_path, verify=True)
    assert all(part in note for part in ("own buffer for output 'y'", "NonZero", "[2, ?]", "--pad-outputs"))
    assert not notes_of(model, tmp_path, pad_outputs=True)


def test_summary_gives_a_formula_that_holds(tmp_path):
    nodes = "i = NonZero(x) f = Cast<to=1>(i) t = ReduceSum(f) c = Concat<axis=1>(x, z) h = Slice(c, k1, end, k1, k3)"
    text = f"(float[N,A] x, float[N,B] z) => (y) {{ {nodes} y = Add(h, t) }}"
    model = parse(text, end=np.int64([2**40]), **NUMBERS)
    [note] = notes_of(model, tmp_path)
    for feeds in (feeds_for(model, N=2, A=4, B=7), feeds_for(model, N=3, A=1, B=1)):
        shape = tuple(eval(note.partition("Its shape is ")[2].partition(";")[0], dict(feeds)))
        assert_same(run_compiled(tmp_path / "model.tflite", feeds, {"y": shape}), expected := run_onnx(model, feeds))
        assert shape == expected[0].shape


def test_summary_tells_of_too_many_axes(tmp_path):
    [note] = notes_of(parse("(float[1,2,1,2,1,2,1,2,3] x) => (y) { y = Relu(x) }"), tmp_path, verify=True)
    assert "more than 8 axes" in note


def test_verification_sees_an_output_that_is_never_written(tmp_path, monkeypatch):
    run_pass, cure = passes.run_pass, compiled_model.compiled_model_outputs.__name__
    monkeypatch.setattr(passes, "run_pass", lambda each, graph: each.name == cure or run_pass(each, graph))
    model = parse("(int64[2] x) => (int64[2] x, y) { y = Neg(x) }")
    with pytest.raises(encircle.ConversionError, match="'x'"):
        encircle.convert(model, tmp_path / "model.tflite", verify=True)
