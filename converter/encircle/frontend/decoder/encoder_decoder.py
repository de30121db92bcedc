"""Reads the folder to which optimum exports an encoder-decoder. Its files and their tensors are tied by their names."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from encircle.errors import InvalidModelError, OptionError, UnsupportedError
from encircle.files import note_read
from encircle.frontend.decoder.merged import branch_of
from encircle.frontend.onnx.editing import keep
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.reading import read
from encircle.frontend.onnx.walk import real_inputs

_ENCODER, _MERGED = "encoder_model.onnx", "decoder_model_merged.onnx"
_SEPARATE = ("decoder_model.onnx", "decoder_with_past_model.onnx")
HIDDEN_STATES, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
"""The decoders take the encoder's first output and its input `MASK` under these names."""
MASK, TOKENS, LOGITS = "attention_mask", "input_ids", "logits"
_CROSS_PAST = re.compile(r"past_key_values\.(\d+)\.encoder\.(k|v)(ey|alue)")


class EncoderDecoder(NamedTuple):
    encoder: Model
    first: Model
    """This decoder reads no past. Beside its own cache, it gives the keys and values of the cross-attention."""
    later: Model
    """This decoder reads a past, and gives only the logits and its own cache."""

    @property
    def crossing(self) -> dict[str, str]:
        """This maps the inputs of `later` that stay the same for a whole text to their names in the converted file."""
        names = {HIDDEN_STATES: "cross_states", ENCODER_MASK: "cross_mask"}
        inputs = input_names(self.later)
        names |= {name: f"cross_{found[2]}_{found[1]}" for name in inputs if (found := _CROSS_PAST.fullmatch(name))}
        return {name: names[name] for name in inputs if name in names}


def input_names(model: Model) -> list[str]:
    return [value.name for value in real_inputs(model.proto.graph)]


def output_names(model: Model) -> list[str]:
    return [value.name for value in model.proto.graph.output]


def present_of(past: str) -> str:
    return past.replace("past_key_values.", "present.", 1)


def read_encoder_decoder(
    folder: Path, prepare_encoder: Callable[[Model], Model], prepare_decoder: Callable[[Model], Model]
) -> EncoderDecoder:
    """Read the encoder and the two separate decoders, or else the merged one."""
    if not (folder / _ENCODER).exists():
        raise OptionError(f"{folder} has no {_ENCODER}", hint="for any model but an encoder-decoder, give its file")
    note_read(*(folder / name for name in _SEPARATE))  # It also counts that one is absent.
    if all((folder / name).exists() for name in _SEPARATE):
        first, later = (prepare_decoder(read(folder / name)) for name in _SEPARATE)
    elif (folder / _MERGED).exists():
        merged = prepare_decoder(read(folder / _MERGED))
        first, later = branch_of(merged, with_past=False), branch_of(merged, with_past=True)
    else:
        reason = f"{folder} has neither {_MERGED} nor {' and '.join(_SEPARATE)}"
        raise OptionError(reason, hint="export it for a --task that ends in -with-past")
    parts = EncoderDecoder(prepare_encoder(read(folder / _ENCODER)), first, later)
    _check_ties(parts)
    own_presents = {present_of(name) for name in input_names(later) if name not in parts.crossing}
    return parts._replace(later=_with_outputs(later, {LOGITS, *own_presents}))


def _check_ties(parts: EncoderDecoder) -> None:
    """Refuse files whose tensors are not named as optimum names them, or that are not of one export."""
    pasts = [name for name in input_names(parts.later) if present_of(name) != name]
    needs = [(parts.first, name, input_names(parts.first)) for name in (TOKENS, HIDDEN_STATES)]
    needs += [(parts.first, name, output_names(parts.first)) for name in (LOGITS, *map(present_of, pasts))]
    if ENCODER_MASK in (*input_names(parts.first), *input_names(parts.later)):
        needs.append((parts.encoder, MASK, input_names(parts.encoder)))
    for model, name, names in needs:
        if name not in names:
            raise UnsupportedError(f"{model.path} has no '{name}', which an encoder-decoder from optimum has")
    if not output_names(parts.encoder):
        raise InvalidModelError(f"{parts.encoder.path} has no output")


def _with_outputs(model: Model, names: set[str]) -> Model:
    if names.issuperset(output_names(model)):
        return model
    model = model.edit()
    keep(model.proto.graph.output, lambda value: value.name in names)
    return model
