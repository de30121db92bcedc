import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tfl
from circle_schema.v0_10.circle.Model import ModelT as CircleModel

from encircle.backends.flatbuffer.schema import TFLITE
from encircle.cli.main import main
from encircle.driver.rewrite import rewrite
from encircle.errors import OutputError, UnsupportedError
from helpers.tflite_files import WEIGHTS, code, packed, plain, product_model, saved


def rewritten(model, folder):
    rewrite(saved(model, folder / "m.tflite"), folder / "m.circle")
    return CircleModel.InitFromPackedBuf((folder / "m.circle").read_bytes())


@pytest.mark.parametrize("command", ["rewrite", "tflite2circle"])
def test_commands_write_circle_that_onert_runs(tmp_path, command):
    onert = pytest.importorskip("onert")
    source, output = str(saved(product_model(), tmp_path / "m.tflite")), tmp_path / "m.circle"
    if command == "rewrite":
        assert main(["rewrite", source, "-o", str(output)]) == 0
    else:
        subprocess.run([sys.executable, "-m", "encircle.cli.tflite2circle", source, output], check=True)
    assert output.read_bytes()[4:8] == b"CIR0"
    assert CircleModel.InitFromPackedBuf(output.read_bytes()).version == 0
    x = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
    np.testing.assert_array_equal(onert.infer.session(str(output)).infer([x])[0], x @ WEIGHTS.mT)


def operator_with_each_options_table():
    """Every number and flag is off its default, so that a lost field shows."""
    for union in ("BuiltinOptions", "BuiltinOptions2"):
        field = "b" + union[1:]
        for kind, number in TFLITE.members(union).items():
            if number:
                options = TFLITE.new(kind)
                for name, default in vars(options).items():
                    if default is not None and name != "compositeAttributesFormat":  # an enum of one member
                        setattr(options, name, type(default)(default != 1))
                yield tfl.OperatorT(inputs=[0, -1], outputs=[2], **{field: options, f"{field}Type": number})


def test_nothing_is_lost_on_the_way_to_circle_and_back(tmp_path):
    model = product_model()
    graph = model.subgraphs[0]
    segments = tfl.DimensionMetadataT(1, 0, 1, tfl.Int32VectorT([0, 1]), 3, tfl.Uint8VectorT([2]))
    details = tfl.BlockwiseQuantizationT(scales=1, zeroPoints=-1, blockSize=32)
    graph.tensors += [
        tfl.TensorT(name="sparse", shape=[99], buffer=1, sparsity=tfl.SparsityParametersT([0], None, [segments])),
        tfl.TensorT(name="nibbles", type=tfl.TensorType.UINT4, isVariable=True, hasRank=True),
        tfl.TensorT(name="blocks", quantization=tfl.QuantizationParametersT([0], [1], [0.5], None, 2, details, 1)),
    ]
    model.operatorCodes += [code("CUSTOM", customCode="Mine", version=3), code("GELU")]
    graph.operators += [
        tfl.OperatorT(1, [0], [2], customOptions=[1, 2], mutatingVariableInputs=[True], intermediates=[4]),
        *operator_with_each_options_table(),
    ]
    model.subgraphs.append(product_model().subgraphs[0])
    model.metadata = [tfl.MetadataT("labels", 1)]

    circle = rewritten(model, tmp_path)
    assert circle.subgraphs[0].operators[0].builtinOptions.adjointRhs
    assert circle.subgraphs[0].tensors[4].type == -1
    assert circle.subgraphs[0].tensors[5].quantization.detailsType == 3
    assert [(each.deprecatedBuiltinCode, each.builtinCode) for each in circle.operatorCodes[1:]] == [
        (32, 32),
        (127, 150),
    ]

    rewrite(tmp_path / "m.circle", tmp_path / "back.tflite")
    back = tfl.ModelT.InitFromPackedBuf((tmp_path / "back.tflite").read_bytes())
    assert back.metadata.pop().name == b"min_runtime_version"
    back.buffers.pop()
    assert plain(back) == plain(tfl.ModelT.InitFromPackedBuf(packed(model)))


def test_old_operator_codes_and_data_behind_the_flatbuffer(tmp_path):
    model = product_model()
    model.operatorCodes[0].builtinCode = 0
    model.buffers[1] = tfl.BufferT(offset=4096, size=WEIGHTS.nbytes)
    operator = model.subgraphs[0].operators[0]
    operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize = 4096 + WEIGHTS.nbytes, 3
    (tmp_path / "m.tflite").write_bytes(packed(model).ljust(4096, b"\0") + WEIGHTS.tobytes() + b"abc")
    rewrite(tmp_path / "m.tflite", tmp_path / "m.circle")
    circle = CircleModel.InitFromPackedBuf((tmp_path / "m.circle").read_bytes())
    assert circle.operatorCodes[0].builtinCode == tfl.BuiltinOperator.BATCH_MATMUL
    assert circle.buffers[1].data.tobytes() == WEIGHTS.tobytes()
    assert circle.subgraphs[0].operators[0].customOptions.tobytes() == b"abc"


@pytest.mark.parametrize(
    ("part", "field", "value", "named"),
    [
        (lambda m: m.subgraphs[0].tensors[0], "type", tfl.TensorType.INT2, "tensor 'x'.*TensorType INT2"),
        (lambda m: m.subgraphs[0].tensors[1], "externalBuffer", 1, "tensor 'weights'.*externalBuffer"),
        (lambda m: m, "externalBuffers", [tfl.ExternalBufferT()], "externalBuffers"),
        (lambda m: m.operatorCodes[0], "builtinCode", 9999, "BuiltinOperator with the number 9999"),
        (lambda m: m.subgraphs[0].operators[0], "builtinOptionsType", 200, "BuiltinOptions with the number 200"),
    ],
)
def test_what_circle_cannot_hold_is_refused_by_name(tmp_path, part, field, value, named):
    model = product_model()
    setattr(part(model), field, value)
    (tmp_path / "m.circle").write_bytes(b"previous")
    with pytest.raises(UnsupportedError, match=named):
        rewritten(model, tmp_path)
    assert (tmp_path / "m.circle").read_bytes() == b"previous"


def test_operators_are_checked_only_against_a_named_target(tmp_path):
    model = product_model()
    model.operatorCodes = [code("ATAN2")]
    assert rewritten(model, tmp_path).operatorCodes[0].builtinCode == tfl.BuiltinOperator.ATAN2
    with pytest.raises(UnsupportedError, match=r"onert.*ATAN2"):
        rewrite(tmp_path / "m.tflite", tmp_path / "m.circle", target="onert")


def test_rank_beyond_the_targets_kernel_is_refused(tmp_path):
    model = product_model()
    model.subgraphs[0].tensors[0].shapeSignature = [-1, 1, 1, 2, 3]
    with pytest.raises(UnsupportedError, match="BATCH_MATMUL of 5 axes"):
        rewrite(saved(model, tmp_path / "m.tflite"), tmp_path / "m.circle", target="onert")


def test_source_is_never_the_output(tmp_path):
    source = saved(product_model(), tmp_path / "m.tflite")
    (tmp_path / "m.circle").symlink_to(source)
    with pytest.raises(OutputError, match="is the source"):
        rewrite(source, tmp_path / "m.circle")


def test_field_from_a_later_schema_is_refused(tmp_path):
    class LaterOptions:
        def Pack(self, builder):
            builder.StartObject(5)
            builder.PrependBoolSlot(4, True, False)
            return builder.EndObject()

    model = product_model()
    model.subgraphs[0].operators[0].builtinOptions = LaterOptions()
    with pytest.raises(UnsupportedError, match="field 4 of BatchMatMulOptions"):
        rewritten(model, tmp_path)
