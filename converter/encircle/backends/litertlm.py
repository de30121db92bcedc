"""The .litertlm file, which Google's litert-lm-builder writes."""

import importlib.util
import math
import shutil
from pathlib import Path

from encircle.errors import OptionError, StageError
from encircle.files import filling
from encircle.frontend.decoder.tokenizer import Tokenizer
from encircle.ir.graph import Graph
from encircle.targets.spec.target import Target


def check_bundle(decode: Graph, target: Target, tokenizer: Tokenizer, context: int) -> None:
    """Refuse a bundle that cannot be written, or that LiteRT-LM would not run. `decode` gives the logits."""
    if not target.signatures:
        raise OptionError(f"LiteRT-LM does not run files for target '{target.name}'")
    if not importlib.util.find_spec("litert_lm_builder"):
        raise StageError("a .litertlm output needs litert-lm-builder: pip install 'encircle[language]'")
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


def write_bundle(output: Path, tflite: Path, tokenizer: Tokenizer, context: int, scratch: Path) -> None:
    from litert_lm_builder import litertlm_builder
    from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

    metadata = LlmMetadata(max_num_tokens=context, jinja_prompt_template=tokenizer.template)
    metadata.llm_model_type.generic_model.SetInParent()
    if tokenizer.start is not None:
        metadata.start_token.token_ids.ids.append(tokenizer.start)
    for stop in tokenizer.stops:
        metadata.stop_tokens.add().token_ids.ids.append(stop)
    settings, vocabulary = scratch / "metadata.pb", scratch / "tokenizer.json"  # the builder goes by the suffix
    settings.write_bytes(metadata.SerializeToString())
    shutil.copyfile(tokenizer.path, vocabulary)

    builder = litertlm_builder.LitertLmFileBuilder()
    builder.add_llm_metadata(str(settings))
    builder.add_hf_tokenizer(str(vocabulary))
    builder.add_tflite_model(str(tflite), litertlm_builder.TfLiteModelType.PREFILL_DECODE)
    with filling(output) as file:
        builder.build(file)
