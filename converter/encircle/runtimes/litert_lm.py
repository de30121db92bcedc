"""Runs a bundle on LiteRT-LM as an app does: it holds a chat, or continues a text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from encircle.runtimes.runner import Runner, Runs

Messages = Sequence[tuple[str, str]]
_ANSWER_TOKENS, _PROMPT_WORDS, _WRITTEN_TOKENS = 2, 12, 16


class Room(NamedTuple):
    """Holds the length of the cache and those of the prefills, to which LiteRT-LM pads the end of a prompt."""

    context: int
    prefills: Sequence[int]

    def left(self, used: int, prompt: int) -> int:
        """Return how many tokens may follow a prompt. The result is 0 or less if that does not fit."""
        rest = prompt % max(self.prefills)
        padding = min(length for length in self.prefills if length >= rest) - rest if rest else 0
        return self.context - used - prompt - 1 if used + prompt + padding <= self.context else 0


class Prompt(NamedTuple):
    """Holds the tokens that the model reads and those that it should. In a running chat they follow the last answer."""

    messages: Messages
    got: list[int]
    want: list[int]
    is_answered: bool


class Continuation(NamedTuple):
    prompt: str
    text: str
    scores: list[float]
    """These are the log probabilities of the tokens that the CPU writes."""


class _LiteRtLm(Runner):
    title = "LiteRT-LM"
    package = "'path/to/encircle[litert-lm]'"

    def _engine(self, bundle: str, *, on_gpu: bool = False) -> Any:
        from litert_lm import Backend, Engine

        return Engine(bundle, backend=Backend.GPU() if on_gpu else Backend.CPU(), cache_dir=":nocache")


@dataclass
class Chatting(_LiteRtLm):
    room: Room
    chats: Sequence[Sequence[tuple[Messages, str]]]
    """Each chat has the messages up to each of its user's, with the prompt that they should give."""

    def run(self, model: str, runs: Runs) -> Iterator[Prompt]:
        with self._engine(model) as engine:
            for turns in self.chats:
                yield from (_given_at_once(engine, messages, text) for messages, text in turns)
                yield from self._sent(engine, turns)

    def _sent(self, engine: Any, turns: Sequence[tuple[Messages, str]]) -> Iterator[Prompt]:
        """Send the user's messages one by one, for as long as they fit the cache."""
        stops = {ids[-1] for ids in engine.eos_token_ids}
        opening = _as_json(turns[0][0][:-1])
        with engine.create_conversation(messages=opening, max_output_tokens=_ANSWER_TOKENS) as chat:
            for number, (messages, text) in enumerate(turns):
                got = _tokens(engine, chat.render_message_to_string(messages[-1][1]))
                want = _after_answer(engine, text, messages, stops) if number else got
                fits = bool(got) and self.room.left(chat.token_count + 1, len(got)) >= _ANSWER_TOKENS
                if got != want or not fits:
                    yield Prompt(messages, got, want, is_answered=False)
                    return
                chat.send_message(messages[-1][1])
                yield Prompt(messages, got, want, is_answered=True)


def _given_at_once(engine: Any, messages: Messages, text: str) -> Prompt:
    with engine.create_conversation(messages=_as_json(messages[:-1])) as chat:
        got = _tokens(engine, chat.render_message_to_string(messages[-1][1]))
    start = [] if engine.bos_token_id is None else [engine.bos_token_id]
    return Prompt(messages, start + got, _tokens(engine, text), is_answered=False)


def _after_answer(engine: Any, text: str, messages: Messages, stops: set[int]) -> list[int]:
    """Return the tokens of `text` behind its last answer, and behind the stop token with which the model ends that."""
    answer, question = (content.strip() for _, content in messages[-2:])
    if answer not in text:
        return []
    ends = text.rindex(answer) + len(answer), text.rfind(question)
    tokens, (first, last) = _tokens(engine, text), (len(_tokens(engine, text[:end])) for end in ends)
    return tokens[next((index + 1 for index in range(first, last) if tokens[index] in stops), first) :]


def _tokens(engine: Any, text: str) -> list[int]:
    return list(engine.tokenize(text)) if text else []


def _as_json(messages: Messages) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in messages]


@dataclass
class Writing(_LiteRtLm):
    """Continues seeded words greedily on the CPU, or on the GPU the prompt that the CPU had."""

    room: Room
    vocabulary: int
    on_cpu: Continuation | None = None

    def run(self, model: str, runs: Runs) -> Iterator[Continuation]:
        from litert_lm import SamplerConfig

        greedy = SamplerConfig(top_k=1, top_p=1.0, temperature=1.0)
        with self._engine(model, on_gpu=self.on_cpu is not None) as engine:
            words = islice(self._words(engine), min(_PROMPT_WORDS, self.room.context // 4))
            prompt = self.on_cpu.prompt if self.on_cpu else "".join(words)
            length = len(_tokens(engine, prompt))
            room = self.room.left(1, length)
            if length < 2 or room < 1:
                return
            options = {"apply_prompt_template": False, "sampler_config": greedy}
            with engine.create_session(max_output_tokens=min(room, _WRITTEN_TOKENS), **options) as session:
                session.run_prefill([prompt])
                text = session.run_decode().texts[0]
            scored, scores = self.on_cpu.text if self.on_cpu else text, []
            is_needed = self.on_cpu is None or text != scored
            if is_needed and 0 < len(_tokens(engine, scored)) <= room:
                with engine.create_session(**options) as session:
                    session.run_prefill([prompt])
                    scores = session.run_text_scoring([scored]).token_scores[0]
        yield Continuation(prompt, text, scores)

    def _words(self, engine: Any) -> Iterator[str]:
        """Yield seeded tokens as text, since a tokenizer may fail on text that is not its own."""
        for token in np.random.default_rng(0).permutation(self.vocabulary).tolist():
            with suppress(RuntimeError, UnicodeError):  # A token may be a part of a letter.
                if (word := engine.detokenize([token])).strip().isalnum():
                    yield word
