"""Runs the encoder of an encoder-decoder on both sides, which starts each text of the decoder's trial."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from encircle.files import note_read
from encircle.frontend.decoder.encoder_decoder import (
    ENCODER_MASK,
    HIDDEN_STATES,
    LOGITS,
    MASK,
    TOKENS,
    EncoderDecoder,
    input_names,
    present_of,
)
from encircle.frontend.decoder.encoding import crossing_of, lower_encoding
from encircle.frontend.decoder.signature import Crossing
from encircle.frontend.lowering.tensors import declared_type
from encircle.frontend.onnx.cutting import prepare
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.ir import Array
from encircle.runtimes.runner import RunError, Runner
from encircle.runtimes.samples import Data, Feeds, Input, read_samples
from encircle.verification.converted_file import Converted
from encircle.verification.seeded_inputs import Sampler
from encircle.verification.source_model import Source


class Encoding(NamedTuple):
    """Holds the source's three models, and the file at its signature `encode`."""

    parts: EncoderDecoder
    file: Converted

    def crossing(self) -> dict[str, Crossing]:
        """Return the inputs of the source's later steps that come from the encoder, with the sizes of the file."""
        sizes = {port.name: port.shape for port in self.file.inputs if port.name in input_names(self.parts.encoder)}
        _, values = lower_encoding(self.parts._replace(encoder=prepare(self.parts.encoder, input_shapes=sizes)), 0)
        return crossing_of(self.parts, values)

    def start_token(self, vocabulary: int) -> int:
        """Return the token with which the export's texts start, since a rounded model is judged on a typical one."""
        path = (self.parts.encoder.path or Path()).with_name("config.json")
        note_read(path)
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            if path.is_file():
                return range(vocabulary).index(json.loads(path.read_bytes())["decoder_start_token_id"])
        return 0

    def samples(self, data: Data | None) -> Iterator[Feeds]:
        """Yield the encoder's inputs, in the sizes that the file has: those of `data`, or one seeded sample."""
        encoder = Source(self.parts.encoder)
        shapes = {port.name: tuple(size or 0 for size in port.shape) for port in self.file.inputs}
        if set(shapes) != set(input_names(encoder.model)):
            raise RunError(f"its encoder takes {', '.join(shapes)}, unlike the source's")
        if data is None:
            yield Sampler(encoder).draw(shapes, {})
        else:
            yield from read_samples(data, [replace(Input.declared_by(x), dims=shapes[x.name]) for x in encoder.inputs])

    def run_file(self, runner: Runner, sample: Feeds) -> dict[str, Array]:
        """Return what the file's encoder gives to each decode step."""
        results = self.file.on(runner).run([[port.stored(sample[port.name]) for port in self.file.inputs]])
        return dict(zip((port.name for port in self.file.outputs), results, strict=True))

    def run_source(self, sample: Feeds, token: int) -> tuple[Array, dict[str, Array]]:
        """Encode the sample and take the first step. Return its logits, and what it gives to the later steps."""
        hidden, *_ = Source(self.parts.encoder).run([sample])
        known = {HIDDEN_STATES: hidden, TOKENS: np.array([[token]])}
        known |= {ENCODER_MASK: sample[MASK]} if MASK in sample else {}
        first, feeds = Source(self.parts.first), {}
        for value in first.inputs:  # The others are a position of 0, and the pasts that a merged decoder ignores.
            zeros = np.zeros([size if isinstance(size, int) else 1 for size in dims_of(value.type) or ()])
            feeds[value.name] = known.get(value.name, zeros).astype(declared_type(value.type.tensor_type.elem_type))
        results = dict(zip(first.outputs, first.run([feeds]), strict=True))
        pasts = {name: results[present_of(name)] for name in input_names(self.parts.later) if present_of(name) != name}
        return results[LOGITS], pasts | {name: known[name] for name in self.parts.crossing if name in known}
