import random
import struct
from types import SimpleNamespace

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tfl
from ai_edge_litert.interpreter import Interpreter

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.describe import describe
from encircle.backends.flatbuffer.quick_builder import QuickBuilder
from encircle.backends.flatbuffer.schema import CIRCLE, TFLITE, Schema
from encircle.driver.rewrite import rewrite
from encircle.errors import ConversionError, InvalidModelError, UnsupportedError
from helpers.tflite_files import WEIGHTS, packed, product_model, saved

WIDE = np.arange(90_000, dtype=np.float32).reshape(3, 30_000).T


def blob(array):
    return SimpleNamespace(nbytes=array.nbytes, load=lambda: array)


def write_wide(path, schema=TFLITE, **keywords):
    model = product_model()
    model.subgraphs[0].tensors[1].shape = list(WIDE.shape)
    with path.open("wb") as file:
        container.write(file, schema, model, [None, blob(WIDE), blob(np.array(7, np.int8))], **keywords)
    return path


@pytest.mark.parametrize("limit", [container.FLATBUFFER_LIMIT, 10_000])
def test_streamed_weights_are_aligned_and_run(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(container, "FLATBUFFER_LIMIT", limit)
    path = write_wide(tmp_path / "m.tflite")
    x = np.ones((1, 2, 3), np.float32)
    np.testing.assert_array_equal(Interpreter(str(path)).get_signature_runner()(x=x)["y"], x @ WIDE.mT)

    stored = tfl.ModelT.InitFromPackedBuf(path.read_bytes()).buffers
    assert [buffer.offset > 0 for buffer in stored] == [False, limit < WIDE.nbytes, False]
    _, _, (_, weights, byte) = container.read(path)
    assert (weights.offset % 16, byte.offset % 16) == (0, 0)
    assert (weights.load().tobytes(), byte.load().tobytes()) == (WIDE.tobytes(), b"\7")


@pytest.mark.parametrize(("schema", "large"), [(TFLITE, False), (Schema("circle_schema.v0_6.circle", "CIR0", 0), True)])
def test_large_file_is_refused_where_it_cannot_load(tmp_path, monkeypatch, schema, large):
    monkeypatch.setattr(container, "FLATBUFFER_LIMIT", 10_000)
    with pytest.raises(UnsupportedError, match="above 2 GiB"):
        write_wide(tmp_path / "m.bin", schema, large=large)


def test_many_weights_land_in_their_places(tmp_path):
    """Enough for two threads, with transposed ones, tiny ones, and two that must wait for each other."""
    counts = np.random.default_rng(0).permutation([1, 3, 5000, 5001, 70_000, 300_000] * 6 + [1_500_000] * 2)
    arrays = [(np.arange(3 * count, dtype=np.int32) + place).reshape(3, -1).T for place, count in enumerate(counts)]
    with (tmp_path / "m.tflite").open("wb") as file:
        container.write(file, TFLITE, product_model(), [None, blob(WEIGHTS), *map(blob, arrays)])
        assert file.tell() == (tmp_path / "m.tflite").stat().st_size
    stored = container.read(tmp_path / "m.tflite")[2][2:]
    assert [each.load().tobytes() for each in stored] == [each.tobytes() for each in arrays]


def test_a_weight_that_fails_on_a_thread_stops_the_writing(tmp_path):
    def fail():
        raise InvalidModelError("cut short")

    blobs = [None, *[blob(WIDE)] * 60, SimpleNamespace(nbytes=WIDE.nbytes, load=fail), blob(WIDE)]
    with (tmp_path / "m.tflite").open("wb") as file, pytest.raises(InvalidModelError, match="cut short"):
        container.write(file, TFLITE, product_model(), blobs)


@pytest.mark.parametrize("seed", range(20))
def test_the_quick_builder_makes_the_librarys_bytes(seed):
    draw, model = random.Random(seed), product_model()
    for _ in range(draw.randrange(40)):
        numbers = [draw.randrange(-(2**31), 2**31) for _ in range(draw.randrange(300))]
        scales = tfl.QuantizationParametersT(scale=np.float32(numbers), zeroPoint=numbers[1:], quantizedDimension=seed)
        tensor = tfl.TensorT(shape=numbers[:5], name="é" * draw.randrange(9), isVariable=draw.random() < 0.5)
        tensor.quantization = draw.choice([scales, None])
        model.subgraphs[0].tensors.append(tensor)
        model.buffers.append(tfl.BufferT(data=list(draw.randbytes(seed)), offset=draw.choice([0, 2**40])))
    made = []
    for builder in (flatbuffers.Builder(), QuickBuilder()):
        builder.Finish(model.Pack(builder), b"TFL3")
        made.append(builder.Output())
    assert made[0] == made[1]


def test_schema_knows_renamed_fields_and_refuses_missing_ones():
    assert CIRCLE.new("BatchMatMulOptions", adjX=True).adjointLhs
    assert "externalBuffer" not in vars(CIRCLE.new("Tensor", externalBuffer=0))
    with pytest.raises(UnsupportedError, match=r"no field Tensor\.externalBuffer"):
        CIRCLE.new("Tensor", externalBuffer=3)
    with pytest.raises(UnsupportedError, match="no table RmsNormOptions"):
        TFLITE.new("RmsNormOptions")


def test_describe(tmp_path):
    model = product_model()
    model.subgraphs[0].tensors[2].quantization = tfl.QuantizationParametersT(scale=[0.5], zeroPoint=[3])
    path = saved(model, tmp_path / "m.tflite")
    quantization = {"scale": [0.5], "zero_point": [3], "axis": 0}
    interface = {
        "inputs": [{"name": "x", "type": "float32", "shape": [None, 2, 3]}],
        "outputs": [{"name": "y", "type": "float32", "shape": [None, 2, 4], "quantization": quantization}],
    }
    assert describe(path) == {
        "format": "tflite",
        **interface,
        "signatures": [{"name": "serving_default", **interface, "picture": None, "counts": {}}],
        "metadata": {},
        "labels": [],
        "picture": None,
        "counts": {},
        "operators": {"BATCH_MATMUL": 1},
        "subgraphs": 1,
        "min_runtime_version": None,
        "weight_bytes": WEIGHTS.nbytes,
        "file_bytes": path.stat().st_size,
    }


@pytest.mark.parametrize(
    ("part", "field", "value", "cause"),
    [
        (lambda m: m, "subgraphs", [], "no subgraph"),
        (lambda m: m.subgraphs[0], "outputs", [3], "tensor 3"),
        (lambda m: m.subgraphs[0].operators[0], "inputs", [0, -2], "tensor -2"),
        (lambda m: m.subgraphs[0].operators[0], "opcodeIndex", 1, "operator code 1"),
        (lambda m: m.subgraphs[0].tensors[1], "buffer", 9, "buffer 9"),
        (lambda m: m.subgraphs[0].tensors[1], "shape", [5, 3], "'weights' has 48 bytes"),
        (lambda m: m.signatureDefs[0], "subgraphIndex", 1, "subgraph 1"),
        (lambda m: m.buffers[1], "offset", 2**40, "behind the end"),
    ],
)
def test_inconsistent_file_is_refused(tmp_path, part, field, value, cause):
    model = product_model()
    setattr(part(model), field, value)
    with pytest.raises(InvalidModelError, match=cause):
        container.read(saved(model, tmp_path / "m.tflite"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has 0 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\3\4 a zip archive", "not a TFLite or Circle file"),
        (packed(product_model())[:300], "truncated or corrupted"),
    ],
    ids=["empty", "pointer", "zip", "truncated"],
)
def test_other_files_are_refused(tmp_path, content, cause):
    (tmp_path / "m.tflite").write_bytes(content)
    with pytest.raises(InvalidModelError, match=cause):
        container.read(tmp_path / "m.tflite")


def mutated(content, generator):
    data = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        position = generator.randrange(8, len(data) - 4)
        if generator.random() < 0.5:
            data[position] = generator.randrange(256)
        else:
            struct.pack_into("<I", data, position & ~3, generator.choice([0, 1, 2**31 - 1, 2**32 - 1, len(data)]))
    return data[: generator.randrange(len(data))] if generator.random() < 0.1 else data


def test_mutated_file_is_refused_or_rewritten_whole(tmp_path):
    source, output = tmp_path / "m.tflite", tmp_path / "m.circle"
    generator, content, refusals = random.Random(1), packed(product_model()), 0
    for _ in range(400):
        source.write_bytes(mutated(content, generator))
        output.unlink(missing_ok=True)
        try:
            rewrite(source, output)
        except ConversionError:
            refusals += 1
            assert not output.exists()
        else:
            assert describe(output)["operators"] == describe(source)["operators"]
    assert 0 < refusals < 400
