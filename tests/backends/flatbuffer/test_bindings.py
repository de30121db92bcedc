"""Bindings that the user made, as one file or as a package folder."""

import re
from pathlib import Path

import pytest
from ai_edge_litert import schema_py_generated
from circle_schema.v0_10 import circle

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.schema import TFLITE, Schema
from encircle.backends.flatbuffer.transcode import rewrite_as
from encircle.errors import OptionError
from helpers.tflite_files import plain, product_model, saved


def renumbered(text):
    return re.sub(r"\bBATCH_MATMUL = \d+", "BATCH_MATMUL = 300", text)


def as_file(folder):
    path = folder / "vendor_generated.py"
    path.write_text(renumbered(Path(schema_py_generated.__file__).read_text()))
    return path


def as_package(folder):
    package = folder / "any name"
    package.mkdir()
    for module in Path(circle.__file__).parent.glob("[A-Z]*.py"):
        text = module.read_text().replace("namespace: circle", "namespace: acme.npu")
        (package / module.name).write_text(renumbered(text).replace(circle.__name__, "acme.npu"))
    return package


@pytest.mark.parametrize("make", [as_file, as_package])
def test_file_goes_to_a_vendor_schema_and_back(tmp_path, make):
    vendor = Schema(str(make(tmp_path)), "ACME", 7)
    source, output, back = saved(product_model(), tmp_path / "m.tflite"), tmp_path / "m.acme", tmp_path / "back.tflite"
    rewrite_as(source, output, vendor)
    schema, model, _ = container.read(output, vendor)
    assert (schema, model.version, model.operatorCodes[0].builtinCode) == (vendor, 7, 300)
    rewrite_as(output, back, TFLITE, vendor)
    assert plain(container.read(back)[1]) | {"metadata": None} == plain(container.read(source)[1])


@pytest.mark.parametrize(
    ("bindings", "cause"),
    [("no_such_module", "No module"), ("json.tool", "gen-object-api"), ("./absent", "no Model.py")],
)
def test_unusable_bindings_are_refused(bindings, cause):
    with pytest.raises(OptionError, match=cause):
        Schema(bindings, "ACME", 0).new("Model")
