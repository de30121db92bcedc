"""`encircle.strip`: from an ONNX model to one without its weights."""

import logging

import onnx

from encircle.files import StrPath
from encircle.onnx_tools.files.read import read
from encircle.onnx_tools.files.save import save
from encircle.onnx_tools.strip.filler import THRESHOLD, stripped
from encircle.pipeline.boundary import public

logger = logging.getLogger("encircle")


@public
def strip(
    source: StrPath | onnx.ModelProto,
    output: StrPath | None = None,
    *,
    threshold: int = THRESHOLD,
    op_type: str = "ConstantOfShape",
    domain: str = "",
) -> onnx.ModelProto:
    """The model with filler for each constant above `threshold` elements. It is also written to `output`, if given.

    `op_type` in `domain` makes the filler: it gets the shape as its input and one element as the attribute `value`.
    """
    result = stripped(read(source), threshold, op_type, domain)
    for kept in result.kept:
        logger.warning("kept the values of %s", kept)
    if output is not None:
        save(result.model, output)
    return result.model.loaded()
