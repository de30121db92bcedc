"""Writes and reads a .litertlm bundle, with Google's litert-lm-builder."""

import importlib.util
import math
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.describe import described
from encircle.errors import InvalidModelError, OptionError, StageError, UnsupportedError
from encircle.files import filling, writing
from encircle.frontend.chat.layout import Chat
from encircle.frontend.decoder.tokenizer import SEAM, Tokenizer, description_for_litert_lm
from encircle.ir import Graph
from encircle.targets.spec.target import Target

_MAGIC = b"LITERTLM"
_PREAMBLE = struct.Struct("<8s3I4xQ")
"""A bundle starts with the magic, the three numbers of its version, and the end of the header that follows."""
_MOST_HEADER_BYTES = 1 << 24
_COPIED_AT_ONCE = 1 << 24


class Contents(NamedTuple):
    """Holds what a bundle has besides its model."""

    tokenizer: Tokenizer
    chat: Chat
    context: int
    is_for_gpu: bool = False


def check_bundle(decode: Graph, target: Target, tokenizer: Tokenizer, context: int) -> None:
    """Refuse a bundle that cannot be written, or that LiteRT-LM would not run. `decode` gives the logits."""
    if not target.signatures:
        raise OptionError(f"LiteRT-LM does not run files for target '{target.name}'")
    _need_builder()
    if context > 10 and all(context % factor for factor in range(2, math.isqrt(context) + 1)):
        reason = (
            f"--context {context} is prime, and LiteRT-LM treats a prime length as a placeholder that it may replace"
        )
        raise OptionError(reason, hint=f"use --context {context - 1}")
    logits = decode.outputs[0].size
    assert isinstance(logits, int)
    # A model may have spare logits. A few added tokens may lack one too, but a stop token may not.
    if max(tokenizer.stops) >= logits or tokenizer.size > 1.01 * logits:
        reason = f"{tokenizer.path} has {tokenizer.size:,} tokens and the model {logits:,}"
        raise OptionError(reason, hint="give its own with --tokenizer")


def check_delegation(graphs: Iterable[Graph], target: Target) -> None:
    """Refuse a bundle for the GPU that leaves an operator to the CPU, which LiteRT-LM does not allow."""
    for op in (op for graph in graphs for op in graph.all_ops()):
        if objection := target.objection(op):
            reason = f"LiteRT-LM's GPU backend must take every operator, and it has no {objection.text}"
            raise UnsupportedError(reason, node=op.origin, hint="leave out --target for a bundle that runs on the CPU")


def write_bundle(output: Path, tflite: Path, contents: Contents, scratch: Path) -> None:
    from litert_lm_builder import litertlm_builder

    metadata, vocabulary = scratch / "metadata.pb", scratch / "tokenizer.json"  # The builder goes by the suffix.
    metadata.write_bytes(_metadata(contents))
    drops_seams = SEAM in (contents.chat.template or "")
    vocabulary.write_text(description_for_litert_lm(contents.tokenizer, drops_seams=drops_seams), encoding="ascii")

    builder = litertlm_builder.LitertLmFileBuilder()
    builder.add_llm_metadata(str(metadata))
    builder.add_hf_tokenizer(str(vocabulary))
    # In float16 the GPU may pick other tokens. The builder's own keyword for this entry prints a line.
    in_float32 = litertlm_builder.Metadata("prefer_activation_type", "fp32", litertlm_builder.DType.STRING)
    builder.add_tflite_model(
        str(tflite),
        litertlm_builder.TfLiteModelType.PREFILL_DECODE,
        backend_constraint="cpu,gpu" if contents.is_for_gpu else "cpu",
        additional_metadata=[in_float32] if contents.is_for_gpu else None,
    )
    with filling(output) as file:
        builder.build(file)


def _metadata(contents: Contents) -> bytes:
    from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

    tokenizer, chat = contents.tokenizer, contents.chat
    metadata = LlmMetadata(max_num_tokens=contents.context, jinja_prompt_template=chat.template)
    metadata.llm_model_type.generic_model.SetInParent()
    if chat.has_start and tokenizer.start is not None:
        metadata.start_token.token_ids.ids.append(tokenizer.start)
    for stop in tokenizer.stops:
        metadata.stop_tokens.add().token_ids.ids.append(stop)
    if thoughts := chat.thoughts:  # LiteRT-LM then takes them out of its cache before the next message.
        metadata.channels.add(channel_name="thought", start=thoughts.start, end=thoughts.end, is_reasoning_channel=True)
    return bytes(metadata.SerializeToString())


def is_bundle(path: Path) -> bool:
    """Tell whether the file starts as a bundle does. One that cannot be read is left to its reader to refuse."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def describe_bundle(path: Path) -> dict[str, Any]:
    """Describe the model in a bundle as a TFLite file is, with the bundle's own facts under the key `bundle`."""
    facts, span = _read_bundle(path)
    return described(path, *container.read(path, span=span)) | {"format": "litertlm", "bundle": facts}


def extract_model(path: Path, output: Path) -> None:
    """Copy the model out of a bundle."""
    _, span = _read_bundle(path)
    with path.open("rb") as bundle, writing(output), output.open("wb") as file:
        bundle.seek(span.start)
        for start in span[::_COPIED_AT_ONCE]:
            file.write(bundle.read(min(_COPIED_AT_ONCE, span.stop - start)))


def _need_builder() -> None:
    if not importlib.util.find_spec("litert_lm_builder"):
        raise StageError("a .litertlm file needs litert-lm-builder: pip install 'path/to/encircle[language]'")


def _read_bundle(path: Path) -> tuple[dict[str, Any], range]:
    """Return the facts of a bundle, and the span of bytes that holds its language model, or else its first model."""
    _need_builder()
    from google.protobuf.message import DecodeError
    from litert_lm_builder.litertlm_core import any_section_data_type_to_string
    from litert_lm_builder.litertlm_header_schema_py_generated import LiteRTLMMetaData
    from litert_lm_builder.litertlm_peek import get_model_type
    from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

    metadata, sections, models = LlmMetadata(), [], dict[str | None, range]()
    try:
        with path.open("rb") as file:
            _, *version, header_end = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
            header = file.read(min(header_end, _MOST_HEADER_BYTES))
            table = LiteRTLMMetaData.GetRootAs(header, 0).SectionMetadata()
            for section in map(table.Objects, range(table.ObjectsLength())):
                span = range(section.BeginOffset(), section.EndOffset())
                if span.stop > path.stat().st_size:
                    raise ValueError("a section ends behind the end of the file")
                kind = any_section_data_type_to_string(section.DataType())
                sections.append({"type": kind, "bytes": len(span)})
                if kind == "TFLiteModel" and span:
                    models.setdefault(get_model_type(section), span)
                elif kind == "LlmMetadataProto":
                    file.seek(span.start)
                    metadata.ParseFromString(file.read(min(len(span), _MOST_HEADER_BYTES)))
    except (struct.error, AttributeError, DecodeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise InvalidModelError(f"{path} is truncated or corrupted: its header does not fit its contents") from error
    if not models:
        raise InvalidModelError(f"{path} holds no TFLite model")
    facts = {
        "version": ".".join(map(str, version)),
        "sections": sections,
        "context": metadata.max_num_tokens or None,
        "start_token": _token(metadata.start_token),
        "stop_tokens": list(map(_token, metadata.stop_tokens)),
        "chat_template": metadata.jinja_prompt_template or None,
    }
    return facts, models.get("tf_lite_prefill_decode") or next(iter(models.values()))


def _token(token: Any) -> list[int] | str | None:
    """Return a token as the bundle states it: by its ids, or as text."""
    return list(token.token_ids.ids) or token.token_str or None
