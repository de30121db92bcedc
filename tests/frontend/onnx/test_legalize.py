import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from encircle.cli.main import main
from encircle.driver.onnx_commands import legalize
from encircle.errors import ConversionError
from helpers.onnx_models import assert_equivalent, op_types, parse_as_is, run, uniform

END = np.iinfo(np.int64).max
IDS = np.array([[3, 1, 2], [0, 2, 1]])
INT32_CASES = {
    "shape arithmetic": (
        """g (int64[2,3] x) => (int64[?] y, int64[2] s) {
            s = Shape(x)  n = ReduceProd(s)  flat = Reshape(x, n)  y = Add(flat, one) }""",
        {"one": [1]},
    ),
    "one constant, both widths": (
        "g (int64[2,3] x) => (int64[2,1,3] y) { sum = Add(x, one)  y = Unsqueeze(sum, one) }",
        {"one": [1]},
    ),
    "sentinels": (
        """g (int64[2,3] x) => (int64[?,?] y, int64[?,?] z) {
            ends = Concat<axis=0>(end, end)  y = Slice(x, starts, ends)
            back = Slice(x, last, begin, last, last)  z = Min(back, end) }""",
        {"end": [END], "starts": [1, 0], "last": [-1], "begin": [-END]},
    ),
    "attributes": (
        """g (int64[2,3] x) => (int64[2,3] y) {
            a = Constant<value_int=2>()  b = Constant<value_ints=[1,2,3]>()  s = Shape(x)
            c = ConstantOfShape<value=int64[1] {7}>(s)  f = Cast<to=1>(x)  d = Cast<to=7>(f)  e = EyeLike<dtype=7>(f)
            ab = Mul(a, b)  cd = Add(c, d)  abe = Add(ab, e)  y = Add(abe, cd) }""",
        {},
    ),
    "indices": (
        """g (int64[2,3] x) => (int64[2,2] top, int64[2,1] best, float[2,3,4] hot, int64[?] all) {
            values, top = TopK(x, two)  best = ArgMax<axis=1>(x)  hot = OneHot(x, four, off_on)  all = Unique(x) }""",
        {"two": [2], "four": 4, "off_on": np.float32([0, 1])},
    ),
    "loop": (
        """g (int64[2,3] x) => (int64[2,3] y, int64[?] turns) {
            y, turns = Loop(end, yes, x) <
                body = b (int64 i, bool go, int64[2,3] sum) => (bool on, int64[2,3] new, int64 turn) {
                    new = Add(sum, i)  on = Less(i, two)  turn = Neg(i) }> }""",
        {"end": END, "yes": True, "two": 2},
    ),
    "branches that reuse names": (
        """g (int64[2,3] x) => (int64[?] y) {
            y = If(yes) <
                then_branch = a () => (int64[2] r) { t = Shape(x)  r = Identity(t) },
                else_branch = b () => (int64[1] r) { t = Constant<value_floats=[1.0]>()  r = Cast<to=7>(t) }> }""",
        {"yes": True},
    ),
    "sequences": (
        "g (int64[2,3] x) => (int64[?,3] y) { s = SplitToSequence(x)  t = SequenceAt(s, one)  y = Add(t, one) }",
        {"one": 1},
    ),
    "range over a shape": (
        """g (int64[2,3] x) => (int64[?] y) {
            s = Shape(x)  n = Gather(s, one)  square = Mul(n, n)  y = Range(one, square, one) }""",
        {"one": 1},
    ),
    "axes and sizes": (
        "g (int64[2,3] x) => (int64[?,?] y) { wide = Pad(x, two, seven, last)  y = CenterCropPad(wide, two) }",
        {"two": [2, 2], "seven": 7, "last": [1]},
    ),
    "passed through": ("g (int64[2,3] x) => (int64[2,3] x, int64[1] one) { }", {"one": [1]}),
}


@pytest.mark.parametrize(("text", "weights"), INT32_CASES.values(), ids=INT32_CASES)
def test_int32(text, weights):
    model = parse_as_is(text, 18, **weights)
    result = legalize(model, int32=True)
    assert_equivalent(result, model, IDS)
    interface = [*result.graph.input, *result.graph.output]
    assert TensorProto.INT64 not in [value.type.tensor_type.elem_type for value in interface]


def test_int32_adds_no_cast_that_it_can_avoid():
    text = "g (int64[2,3] x) => (int64[6] y) { picked = Gather(table, x)  y = Reshape(picked, flat) }"
    result = legalize(parse_as_is(text, table=np.arange(4), flat=[6]), int32=True)
    assert op_types(result) == ["Gather", "Reshape"]
    assert [tensor.data_type for tensor in result.graph.initializer] == [TensorProto.INT32, TensorProto.INT64]


def test_int32_of_a_sparse_initializer():
    model = parse_as_is("g (int64[2,3] x) => (int64[2,3] y) { y = Add(x, few) }")
    values, indices = (helper.make_tensor(name, TensorProto.INT64, [1], [2]) for name in ("few", "where"))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    assert_equivalent(legalize(model, int32=True), model, IDS)


def test_int32_around_another_domain():
    text = "g (int64[2,3] x) => (int64[2,3] y) { a = Neg(x)  b = local.Mystery(a)  y = Add(b, a) }"
    result = legalize(parse_as_is(text), int32=True)
    assert op_types(result) == ["Neg", "Cast", "Mystery", "Add", "Cast"]


@pytest.mark.parametrize(
    ("nodes", "name"),
    [
        ("y = Add(x, big)", "big"),
        ("y = Max(x, big)", "big"),
        ("c = Constant<value_int=-5000000000>()  y = Add(x, c)", "c"),
        ("square = Mul(fits, fits)  y = Add(x, square)", "square"),
        ("f = Constant<value_float=1e10>()  whole = Cast<to=7>(f)  y = Add(x, whole)", "whole"),
    ],
)
def test_int32_never_wraps(nodes, name):
    model = parse_as_is(f"g (int64[2,3] x) => (int64[2,3] y) {{ {nodes} }}", fits=100_000)
    if "big" in nodes:
        model.graph.initializer.append(helper.make_tensor("big", TensorProto.INT64, [], [2**40]))
    with pytest.raises(ConversionError, match=f"tensor '{name}' holds"):
        legalize(model, int32=True)


def test_keep_io_order():
    text = """
    g (float[2] c, float[2] a, bool b) => (float[2] z, float[2] c, float[2] z, float[2] w) {
        "0002_a" = Neg(a)
        z = If(b) <then_branch = t () => (float[2] r) { "0001_c" = Abs(c)  r = Sub("0001_c", "0002_a") },
                   else_branch = e () => (float[2] r) { r = Identity(a) }>
    }"""
    model = parse_as_is(text, w=uniform(2))
    result = legalize(model, keep_io_order=True)
    assert [value.name for value in result.graph.input] == ["0001_c", "0002_a", "0003_b"]
    assert [value.name for value in result.graph.output] == ["0001_z", "0002_c", "0003_z", "0004_w"]
    assert_equivalent(result, model, uniform(2, seed=1), uniform(2, seed=2), True)


def test_keep_io_order_leaves_listed_weights_alone():
    model = parse_as_is("g (float[2] a, float[2] w) => (float[2] y) { y = Add(a, w) }", 8, ir_version=3, w=uniform(2))
    result = legalize(model, keep_io_order=True)
    assert [value.name for value in result.graph.input] == ["0001_a", "w"]
    assert_equivalent(result, model, uniform(2))


@pytest.mark.parametrize("function_opset", [17, 16])
def test_inlines_calls_and_keeps_the_rest(function_opset):
    text = f"""
    g (float[2] x) => (float[2] y) {{ a = local.leak<slope=0.5>(x)  y = local.leak(a) }}
    <domain: "local", opset_import: ["": {function_opset}]>
    leak <slope: float = 0.25> (x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}"""
    model = parse_as_is(text, ir_version=9)
    model.doc_string, model.producer_name = "words", "maker"
    helper.set_model_props(model, {"key": "value"})
    before = model.SerializeToString()
    result = legalize(model, int32=True, unroll=True)
    assert model.SerializeToString() == before
    assert [node.op_type for node in result.graph.node] == ["LeakyRelu"] * 2
    np.testing.assert_allclose(run(result, np.float32([-8, 1]))[0], [-1, 1])
    for field in ("ir_version", "doc_string", "producer_name", "metadata_props", "opset_import", "functions"):
        assert getattr(result, field) == getattr(model, field)


def test_operator_whose_defaults_onnx_forgets():
    model = parse_as_is("g (float[2,2,2,2] x) => (float[2,2,2,2] y) { y = MeanVarianceNormalization(x) }")
    assert_equivalent(legalize(model), model, uniform(2, 2, 2, 2))


def test_mends_what_only_the_checker_minds():
    model = parse_as_is("g (float[N] x) => (float[1] y) <float[1] a> { y = Neg(a)  a = Abs(x) }")
    model.graph.name = ""
    result = legalize(model, input_shapes={"x": [3]})
    onnx.checker.check_model(result, full_check=True)
    assert result.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 3


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, lost)", "nothing gives tensor 'lost', which Add node 'y' needs"),
        ("a = Add(x, y)  y = Neg(a)", "cycle"),
        ('y = LeakyRelu<alpha="high">(x)', "alpha"),
    ],
)
def test_refuses_broken_graphs(nodes, message):
    with pytest.raises(ConversionError, match=message):
        legalize(parse_as_is(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_command_writes_external_data(tmp_path, capsys):
    model = parse_as_is(
        "g (float[1,64] x) => (float[1,64] y) { a = MatMul(x, w)  y = Add(a, b) }", w=uniform(64, 64), b=uniform(64)
    )
    source, output = tmp_path / "model.onnx", tmp_path / "out.onnx"
    onnx.save(model, source)
    assert main(["legalize", str(source), "-o", str(output), "--external-data", "--int32"]) == 0
    assert (tmp_path / "out.onnx.data").stat().st_size == 64 * 64 * 4
    assert_equivalent(output, model, uniform(1, 64))

    assert main(["legalize", str(output), "-o", str(tmp_path / "out.onnx.data")]) == 1
    assert "it is the source" in capsys.readouterr().err
