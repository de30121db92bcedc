"""A target file caps the versions of operators, and what needs a later one is rewritten or refused."""

import numpy as np
import pytest

import encircle
from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.schema import builtin_name
from encircle.errors import UnsupportedError
from encircle.ir import INT8, INT16
from encircle.targets.loading import load_target
from helpers.checks import Fed, assert_same, floats, refusal, run_litert, run_onnx, single


def capped(folder, kind, version):
    (folder / "mine.toml").write_text(f"extends = 'litert'\n[operators]\n{kind}.version = {version}")
    return folder / "mine.toml"


@pytest.mark.parametrize(
    ("kind", "cap", "source"),
    [
        ("TRANSPOSE", 1, single("Transpose", floats(2, 3, 4, 5, 6, 2))),
        ("TRANSPOSE", 2, single("Transpose", floats(2, 3) > 0)),
        ("CONV_2D", 5, single("Conv", floats(1, 8, 5, 5), floats(8, 4, 3, 3), group=2)),
        ("SUB", 2, single("Sub", floats(2, 3, 4, 5, 6), Fed(floats(3, 1, 5, 1)))),
        ("ABS", 4, single("Abs", np.array([-(2**30) - 1, 4], np.int32))),
    ],
)
def test_later_version_is_rewritten(tmp_path, kind, cap, source):
    def versions(**options):
        encircle.convert(source[0], tmp_path / "m.tflite", **options)
        schema, model, _ = container.read(tmp_path / "m.tflite")
        return [code.version for code in model.operatorCodes if builtin_name(schema, code) == kind]

    assert max(versions()) > cap
    assert max(versions(target=capped(tmp_path, kind, cap)), default=0) <= cap
    assert_same(run_litert(tmp_path / "m.tflite", source[1]), run_onnx(*source))


def test_version_that_no_rewrite_avoids_is_refused(tmp_path):
    source, _ = single("Conv", floats(1, 2, 7, 7), floats(2, 1, 3, 3), group=2, dilations=[2, 2])
    target = capped(tmp_path, "DEPTHWISE_CONV_2D", 1)
    target.write_text(target.read_text() + "\nCONV_2D = false")
    assert "has no DEPTHWISE_CONV_2D of version 2" in refusal(source, target=target)
    encircle.convert(source, tmp_path / "m.tflite")
    with pytest.raises(UnsupportedError, match="has no DEPTHWISE_CONV_2D of version 2"):
        encircle.rewrite(tmp_path / "m.tflite", tmp_path / "again.tflite", target=target)


def test_cap_rules_out_the_quantized_types_of_later_versions(tmp_path):
    target = load_target(capped(tmp_path, "TANH", 2))
    assert (target.takes_quantized("TANH", INT8), target.takes_quantized("TANH", INT16)) == (True, False)
