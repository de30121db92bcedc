"""The .litertlm file, which Google's litert-lm-builder writes."""

import importlib.util
import math
import shutil
from pathlib import Path

from encircle.errors import OptionError, StageError
from encircle.files import filling
from encircle.frontend.decoder.tokenizer import Tokenizer


def check_bundle(context: int) -> None:
    if not importlib.util.find_spec("litert_lm_builder"):
        raise StageError("a .litertlm output needs litert-lm-builder: pip install 'encircle[language]'")
    if context > 10 and all(context % factor for factor in range(2, math.isqrt(context) + 1)):
        raise OptionError(f"LiteRT-LM takes a prime length for one that it may change; use --context {context - 1}")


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
