import contextlib
import random
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from encircle.driver.inspect import inspect
from encircle.driver.onnx_commands import legalize, list_tensors, load_onnx, load_tensors, save_onnx, strip
from encircle.errors import ConversionError
from encircle.frontend.onnx import saving
from encircle.frontend.onnx.node_order import ordered_nodes
from encircle.frontend.onnx.reading import read
from encircle.frontend.onnx.walk import all_tensors
from helpers.onnx_models import assert_equivalent, parse_as_is, uniform

X = uniform(1, 64)


@pytest.fixture
def model():
    """Return a model with large weights wherever exporters put them."""
    text = """
    g (float[1,64] x) => (float[1,64] y) {
        c = Constant<value_float=0.0>()  a = MatMul(x, w)  b = MatMul(a, c)
        y = If(yes) <then_branch = t () => (float[1,64] r) { r = MatMul(b, inner) },
                     else_branch = e () => (float[1,64] s) { s = Identity(b) }>
    }"""
    model = parse_as_is(text, w=uniform(64, 64), yes=True)
    value = numpy_helper.from_array(uniform(64, 64, seed=1))
    model.graph.node[0].attribute[0].CopyFrom(helper.make_attribute("value", value))
    inner = helper.make_tensor(
        "inner", TensorProto.FLOAT, [64, 64], uniform(64, 64, seed=2)
    )  # This goes into float_data.
    model.graph.node[3].attribute[0].g.initializer.append(inner)
    return model


@pytest.fixture
def external(model, tmp_path):
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    save_onnx(model, path, external_data=True)
    return path


def test_large_weights_stay_on_disk(model, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    light = read(tmp_path / "model.onnx")
    assert light.proto.ByteSize() < 1000
    for (_, found), (_, expected) in zip(all_tensors(light.proto), all_tensors(model), strict=True):
        np.testing.assert_array_equal(light.array(found), numpy_helper.to_array(expected))
    saving.save(light, tmp_path / "copy.onnx")
    assert_equivalent(tmp_path / "copy.onnx", model, X)


@pytest.mark.parametrize("dtype", [np.float16, np.int64, np.bool_, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_element_types_on_disk(dtype, tmp_path):
    weights = (uniform(20_001) * 7).astype(dtype)
    onnx.save(parse_as_is("g () => (w) { }", 21, w=weights), tmp_path / "model.onnx")
    light = read(tmp_path / "model.onnx")
    np.testing.assert_array_equal(light.array(light.proto.graph.initializer[0]), weights, strict=True)


@pytest.mark.parametrize("external_data", [False, True])
def test_rewriting_never_holds_all_weights(external_data, tmp_path):
    weights = {f"w{index}": np.zeros(1 << 18, np.float32) for index in range(16)}
    onnx.save(
        parse_as_is(f"g () => (float[N] y) {{ y = Sum({', '.join(weights)}) }}", **weights), tmp_path / "model.onnx"
    )
    tracemalloc.start()
    legalize(tmp_path / "model.onnx", tmp_path / "out.onnx", external_data=external_data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 << 20


def test_what_one_file_cannot_hold_goes_beside_it(model, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", 20_000)
    save_onnx(model, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size == 3 * 64 * 64 * 4
    assert_equivalent(tmp_path / "out.onnx", model, X)


def test_loading_named_tensors(model, external, tmp_path):
    listed = {tensor["name"]: tensor["external"] for tensor in list_tensors(external)}
    assert listed == {"w": "model.onnx.data", "c": "model.onnx.data", "inner": "model.onnx.data", "yes": None}
    partial = load_onnx(external, external_data=False)
    load_tensors(partial, ["w"], external)
    assert [tensor["name"] for tensor in list_tensors(partial) if tensor["external"]] == ["c", "inner"]
    np.testing.assert_array_equal(numpy_helper.to_array(partial.graph.initializer[0]), uniform(64, 64))
    with pytest.raises(ConversionError, match="nearest: 'inner'"):
        load_tensors(partial, ["iner"], external)
    with pytest.raises(ConversionError, match="give the model's path"):
        save_onnx(partial, tmp_path / "whole.onnx")
    save_onnx(partial, tmp_path / "whole.onnx", source=external)
    assert_equivalent(tmp_path / "whole.onnx", model, X)
    assert_equivalent(load_onnx(external), model, X)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "absent.data", "data file of tensor 'w' is missing"),
        ("location", "../outside.data", "outside the model's folder"),
        ("location", "{root}/outside.data", "outside the model's folder"),
        ("location", "link.data", "outside the model's folder"),
        ("location", "", "names no file"),
        ("offset", "40000", "too short"),
        ("offset", "-1", "broken reference"),
        ("length", "many", "broken reference"),
        ("length", "12", "tensor 'w' has 12 bytes"),
    ],
)
def test_bad_external_data(external, tmp_path, key, value, message):
    (tmp_path / "outside.data").write_bytes(bytes(50_000))
    external.with_name("link.data").symlink_to(tmp_path / "outside.data")
    proto = onnx.load(external, load_external_data=False)
    next(entry for entry in proto.graph.initializer[0].external_data if entry.key == key).value = value.format(
        root=tmp_path
    )
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(ConversionError, match=message):
        read(external)


def test_hugging_face_cache(model, external, tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for blob, path in enumerate(sorted(external.parent.iterdir())):
        (snapshot / path.name).symlink_to(path.rename(path.with_name(str(blob))))
    with saving.as_file(read(snapshot / "model.onnx")) as path:
        assert_equivalent(path, model, X)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(40), "PyTorch checkpoint"),
        (b"\x80\x02\x8a\nl\xfc\x9cF", "PyTorch checkpoint"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "TensorFlow Lite"),
        (b"some words", "not an ONNX model"),
        (b"\x08\x08", "has no graph"),
    ],
)
def test_other_files(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ConversionError, match=message):
        read(tmp_path / "model.onnx")


def test_missing_truncated_and_garbled_files(model, tmp_path):
    whole = model.SerializeToString()
    (tmp_path / "half.onnx").write_bytes(whole[:30_000])
    (tmp_path / "garbled.onnx").write_bytes(whole.replace(b"inner", b"inn\xffr"))
    cases = {
        "absent.onnx": "No such file",
        ".": "not a regular file",
        "half.onnx": "truncated",
        "garbled.onnx": "corrupted",
    }
    for name, message in cases.items():
        with pytest.raises(ConversionError, match=message):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("dims", "message"), [([64, 65], "has 16384 bytes"), ([-64, -64], "impossible shape"), ([2**40] * 2, "impossible")]
)
def test_weights_that_do_not_fit_their_shape(model, tmp_path, dims, message):
    model.graph.initializer[0].dims[:] = dims
    onnx.save(model, tmp_path / "model.onnx")
    for source in (model, tmp_path / "model.onnx"):
        with pytest.raises(ConversionError, match=f"tensor 'w' .*{message}"):
            read(source)


def test_order_counts_captured_names_and_drops_dead_nodes(model):
    nodes = [*reversed(model.graph.node), helper.make_node("Neg", ["x"], ["dead"])]
    graph = helper.make_graph(nodes, "g", model.graph.input, model.graph.output)
    assert [node.output[0] for node in ordered_nodes(graph)] == ["a", "c", "b", "y"]
    graph.node.append(helper.make_node("Neg", ["x"], ["a"]))
    with pytest.raises(ConversionError, match="'a' is defined twice"):
        ordered_nodes(graph)


def test_order_of_a_long_reversed_chain():
    nodes = [helper.make_node("Neg", [f"t{index}"], [f"t{index + 1}"]) for index in range(20_000)]
    assert ordered_nodes(onnx.GraphProto(node=nodes[::-1]), ["t20000"]) == nodes


def test_mutated_files_are_refused_or_handled(tmp_path):
    text = """
    g (float[4,1,2] x, int64[1] n) => (float[?,1,2] y) {
        all, h = GRU<hidden_size=2, direction="forward">(x, w, w)  end = local.twice(n)  y = Slice(h, zero, end) }
    <domain: "local", opset_import: ["": 17]>
    twice (a) => (b) { b = Add(a, a) }"""
    whole, chance, path = (
        parse_as_is(text, w=uniform(1, 6, 2), zero=[0]).SerializeToString(),
        random.Random(0),
        tmp_path / "m",
    )
    tools = [inspect, lambda it: strip(it, threshold=4), lambda it: legalize(it, unroll=True, int32=True)]
    handled = 0
    for _ in range(300):
        mutated = bytearray(whole)
        mutated[chance.randrange(len(whole))] = chance.choice([0, 1, 7, 255, chance.randrange(256)])
        path.write_bytes(mutated)
        for tool in tools:
            with contextlib.suppress(ConversionError):
                handled += bool(tool(path))
    assert 0 < handled < 900
