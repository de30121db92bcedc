"""Implements `encircle.rewrite`, which writes a finished model file in another format."""

from pathlib import Path

from encircle.backends.flatbuffer.schema import CIRCLE, TFLITE
from encircle.backends.flatbuffer.transcode import rewrite_as, rewrite_file
from encircle.driver.boundary import public
from encircle.driver.formats import refuse_other_format, target_for
from encircle.files import StrPath, replacing


@public
def rewrite(source: StrPath, output: StrPath, *, target: StrPath | None = None) -> None:
    """Copy a TFLite or Circle file with its graph unchanged. What the output cannot hold is refused by name.

    The output is written for `target`; without one, as TFLite if it ends in .tflite and else as Circle.
    One that ends in .cc holds a TFLite source as it is, for a microcontroller.
    """
    source, output = Path(source), Path(output)
    if output.suffix == ".cc":
        from encircle.driver.c_files import embed

        embed(source, output, target_for(output.suffix, target))
        return
    refuse_other_format(output)
    if target is None:
        rewrite_as(source, output, TFLITE if output.suffix == ".tflite" else CIRCLE)
        return
    consumer = target_for(output.suffix, target)
    with replacing(output) as file:
        rewrite_file(source, file, consumer)
