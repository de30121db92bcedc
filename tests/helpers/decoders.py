"""A decoder's next tokens, by onnxruntime and by LiteRT-LM."""

import numpy as np
import onnxruntime
import pytest

from example_decoder import GROUPS, SIZE, TOKENS


def logits_of(model, tokens):
    """Of the whole text in one run, without a past."""
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)], "position_ids": [range(len(tokens))]}
    feeds, past = {name: np.int64(array) for name, array in feeds.items()}, np.zeros((1, GROUPS, 0, SIZE), np.float32)
    return session.run(["logits"], {each.name: feeds.get(each.name, past) for each in session.get_inputs()})[0][0]


def continued(model, text, count, start=()):
    tokens = [*start, *map(TOKENS.index, text)]
    for _ in range(count):
        tokens.append(int(logits_of(model, tokens)[-1].argmax()))
    return "".join(TOKENS[token] for token in tokens[-count:])


def engine_for(bundle):
    litert_lm = pytest.importorskip("litert_lm")
    return litert_lm.Engine(str(bundle), backend=litert_lm.Backend.CPU(thread_count=1), cache_dir=":nocache")


def greedy():
    return pytest.importorskip("litert_lm").SamplerConfig(top_k=1, top_p=1.0, temperature=1.0)


def written_by(engine, parts, count):
    """Each of `parts` is prefilled by itself."""
    with engine.create_session(
        apply_prompt_template=False, sampler_config=greedy(), max_output_tokens=count
    ) as session:
        for part in parts:
            session.run_prefill([part])
        return session.run_decode().texts[0]
