"""`encircle.legalize`: from an ONNX model to a simpler one."""

from collections.abc import Mapping, Sequence

import onnx

from encircle.files import StrPath
from encircle.onnx_tools.files.read import read
from encircle.onnx_tools.files.save import EXTERNAL_THRESHOLD, save
from encircle.onnx_tools.legalize.steps import legalized
from encircle.pipeline.boundary import public
from encircle.pipeline.options import Options
from encircle.pipeline.shapes import annotate


@public
def legalize(
    source: StrPath | onnx.ModelProto,
    output: StrPath | None = None,
    *,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    unroll: bool = False,
    unroll_rnn: bool = False,
    unroll_lstm: bool = False,
    unroll_gru: bool = False,
    int32: bool = False,
    keep_io_order: bool = False,
    external_data: bool = False,
    size_threshold: int = EXTERNAL_THRESHOLD,
) -> onnx.ModelProto | None:
    """Inline functions and make the rewrites asked for. The result computes the same and passes ONNX's full check.

    It is written to `output` without all weights ever being in memory; with no `output`, it is returned.
    """
    unrolled = Options(unroll=unroll, unroll_rnn=unroll_rnn, unroll_lstm=unroll_lstm, unroll_gru=unroll_gru).unrolled
    model = legalized(
        read(source),
        input_shapes=input_shapes,
        unrolled=unrolled,
        int32=int32,
        keep_io_order=keep_io_order,
        annotate=annotate,
    )
    if output is None:
        return model.loaded()
    save(model, output, external_data=external_data, threshold=size_threshold)
    return None
