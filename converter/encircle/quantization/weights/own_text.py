"""Lets a decoder write the text on which its weights are fitted and checked."""

import math
import tempfile
from collections.abc import Callable, Container
from pathlib import Path

from encircle.backends.flatbuffer.encode import write_graph
from encircle.backends.flatbuffer.schema import TFLITE
from encircle.files import writing
from encircle.frontend.decoder.text_inputs import TextInputs
from encircle.ir import Graph, Origin
from encircle.ir.copying import GraphCopy
from encircle.modes import MODES, Mode
from encircle.quantization.heuristics import OWN_TEXT_HELD_OUT, OWN_TEXT_PIECE_LENGTH, OWN_TEXT_TOKENS
from encircle.quantization.measuring.runner import SampleRunner
from encircle.quantization.measuring.samples import Samples
from encircle.quantization.weights.modes import round_weights
from encircle.runtimes.text_writer import TextWriter


def own_text(
    decoder: TextInputs, mode: Mode, keep_float: Container[Origin], finish: Callable[[Graph], None]
) -> SampleRunner | None:
    """Return a runner for the decoder's own texts, of which the last are held out, or None if it is no decoder.

    A copy with int8 weights writes them, since it is several times faster and the text need only be typical.
    """
    tokens_per_text = decoder.arrays[decoder.tokens].size
    fitting = math.ceil(OWN_TEXT_TOKENS[mode.weight_bits] / tokens_per_text)
    count = fitting + math.ceil(OWN_TEXT_HELD_OUT / tokens_per_text)
    quick = GraphCopy(decoder.graph).graph
    quick.sink.set_inputs([quick.outputs[decoder.logits]])
    quick.output_names = ["probe"]
    quick.prune()
    round_weights(quick, MODES["dynamic-int8"], keep_float, {})
    finish(quick)
    writer = TextWriter(decoder.tokens, decoder.vocabulary, count, OWN_TEXT_PIECE_LENGTH)
    with tempfile.TemporaryDirectory(prefix="encircle-") as folder:
        path = Path(folder, "writer.tflite")
        with writing(path), path.open("wb") as file:
            write_graph(quick, file, TFLITE)
        samples = Samples(map(decoder.with_tokens, writer.execute(path, [decoder.arrays])))
    if not len(samples):
        return None
    runner = SampleRunner(samples, finish, {})
    runner.fitting_count = fitting
    return runner
