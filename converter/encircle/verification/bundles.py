"""Judges a bundle on LiteRT-LM itself: the tokens of a chat against Jinja2's, and the GPU's text against the CPU's."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from encircle.errors import Caution
from encircle.fidelity.figures import sqnr_of_values
from encircle.frontend.decoder.tokenizer import Tokenizer
from encircle.runtimes.litert_lm import Chatting, Continuation, Messages, Prompt, Room, Writing
from encircle.runtimes.runner import RunError
from encircle.runtimes.template_sandbox import TemplateSandbox

_SYSTEM = ("system", "Be brief")
_CHAT = [("user", "Hi"), ("assistant", "Hello"), ("user", "Why?"), ("assistant", "Because"), ("user", " And then?\n")]
_TOKENS_SHOWN = 6


class Bundle(NamedTuple):
    path: Path
    room: Room
    vocabulary: int


class BundleVerdict(NamedTuple):
    notes: list[str]
    failure: str | None = None


def judge_bundle(bundle: Bundle, tokenizer: Tokenizer | None, gpu_sqnr: float | None) -> BundleVerdict:
    """Hold a chat if `tokenizer` has a template. With `gpu_sqnr`, the GPU must keep that much of the CPU's result."""
    if not importlib.util.find_spec("litert_lm"):
        return BundleVerdict([Caution(f"the bundle was not tried on LiteRT-LM: pip install {Chatting.package}")])
    notes: list[str] = []
    try:
        if tokenizer and tokenizer.template:
            notes.append(_judge_chat(bundle, tokenizer, tokenizer.template))
        if gpu_sqnr is not None or not notes:
            notes.append(_judge_text(bundle, gpu_sqnr))
    except RunError as error:
        return BundleVerdict(notes, f"the bundle fails: {error}")
    return BundleVerdict(notes)


def _judge_chat(bundle: Bundle, tokenizer: Tokenizer, template: str) -> str:
    chats = [turns for opening in ([], [_SYSTEM]) if (turns := list(_turns(tokenizer, template, opening)))]
    if not chats:
        return "the chat is not judged, as Jinja2 does not render its template"
    prompts: list[Prompt] = list(Chatting(bundle.room, chats).execute(bundle.path, ()))
    for messages, got, want, _ in prompts:
        if got != want:
            same = next((index for index, (a, b) in enumerate(zip(got, want, strict=False)) if a != b), None)
            same = min(len(got), len(want)) if same is None else same
            got, want = (side[same : same + _TOKENS_SHOWN] for side in (got, want))
            roles = ", ".join(role for role, _ in messages)
            raise RunError(
                f"after the messages {roles}, LiteRT-LM reads the tokens {got} where the template has {want}"
            )
    count, answers = sum(map(len, chats)), sum(prompt.is_answered for prompt in prompts)
    return (
        f"LiteRT-LM reads the chat template's tokens in {count} turns, and answers the {answers} that fit the context"
    )


def _turns(tokenizer: Tokenizer, template: str, opening: Messages) -> Iterator[tuple[Messages, str]]:
    """Yield the messages up to each of the user's with their prompt, for as long as the template gives one."""
    from encircle.frontend.chat.rendering import prompts_of

    chats = [[*opening, *_CHAT[:length]] for length in range(1, len(_CHAT) + 1, 2)]
    texts = TemplateSandbox(partial(prompts_of, template, tokenizer.chat.special, chats)).result()
    for messages, text in zip(chats, texts, strict=True):
        if text is None:
            return
        yield messages, text


def _judge_text(bundle: Bundle, gpu_sqnr: float | None) -> str:
    """Texts may part at a near tie. Then the GPU must give the CPU's tokens the probabilities that the CPU does."""

    def written(on_cpu: Continuation | None) -> Continuation | None:
        return next(iter(list(Writing(bundle.room, bundle.vocabulary, on_cpu).execute(bundle.path, ()))), None)

    if not (on_cpu := written(None)):
        return "LiteRT-LM loads the bundle, but its context is too short for a trial"
    if gpu_sqnr is None or not (on_gpu := written(on_cpu)):
        return "LiteRT-LM continues a text with the bundle"
    if on_gpu.text == on_cpu.text:
        return "LiteRT-LM's GPU backend writes the CPU's text"
    sqnr = sqnr_of_values([np.exp(on_gpu.scores)], [np.exp(on_cpu.scores)]) if on_cpu.scores else None
    if sqnr is None or not sqnr >= gpu_sqnr:
        raise RunError(f"LiteRT-LM's GPU backend writes {on_gpu.text!r} where the CPU writes {on_cpu.text!r}")
    return f"LiteRT-LM's GPU backend parts from the CPU's text, whose probabilities keep {sqnr:.1f} dB there"
