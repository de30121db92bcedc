"""Supplies the trial for a decoder with a fixed cache: both sides read the same tokens, each with its own cache."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from encircle.analysis.masks import SMALLEST_FILL
from encircle.fidelity.figures import sqnr_of_logits, sqnr_of_values
from encircle.frontend.decoder.input_roles import find_roles
from encircle.frontend.decoder.signature import causal_mask, lower_step
from encircle.frontend.lowering.lower import lower
from encircle.frontend.lowering.tensors import declared_type
from encircle.frontend.onnx.saving import as_file
from encircle.ir import FLOAT32, INT32, Array
from encircle.runtimes.fed_back import FedBack, TextSampler
from encircle.runtimes.onnx_runtime import OnnxRuntime
from encircle.runtimes.runner import RunError, Runner, States
from encircle.verification.converted_file import DECODE, STEP_INPUTS, Converted
from encircle.verification.difference import Difference, lack_of_signal, measure
from encircle.verification.source_model import Source, UnverifiableError
from encircle.verification.trial import Badness, Series, Trial

_DECODE_STEPS, _NOISY_DECODE_STEPS = 4, 48


class _Call(NamedTuple):
    """One run of a signature, which reads the tokens at these positions."""

    signature: str
    positions: range


class DecoderTrials:
    """One trial, whose outputs are the logits of a few decode steps after each prefill."""

    are_seeded = False

    def __init__(self, source: Source, decode: Converted) -> None:
        """`decode` is the file at its decode step."""
        self.source = source
        self.context, self.vocabulary = decode.inputs[2].shape[-1] or 0, decode.outputs[0].shape[-1] or 0
        self.prefills = {name: decode.at(name).inputs[0].shape[-1] or 0 for name in decode.other_signatures}
        self.ports = find_roles(lower(source.model, float32=True))
        presents = lower_step(source.model, self.ports, 1, self.context, with_logits=True).presents
        self.input_names = [value.name for value in source.inputs]
        outputs = [value.name for value in source.model.proto.graph.output]
        self.feedback = {self.input_names.index(past): outputs.index(present) for past, present in presents.items()}

    def in_words(self, is_noisy: bool) -> str:
        return "the source's own text" if is_noisy else "seeded tokens"

    def run(self, converted: Converted, tolerance: float, badness: Badness, *, is_noisy: bool) -> Series:
        seeded = np.random.default_rng(0).integers(0, self.vocabulary, (1, self.context), INT32)
        expected, differences, blind_spots = {}, {}, {}
        step_count = _NOISY_DECODE_STEPS if is_noisy else _DECODE_STEPS
        for calls in _plan_texts(self.prefills or {DECODE: 1}, self.context, step_count):
            tokens, wanted = self._sampled_text(calls, seeded) if is_noisy else self._given_text(calls, seeded)
            results = dict(self._run_file(converted, calls, tokens))
            # Noise falls unevenly on the steps, so those after one prefill are judged together.
            for positions in _consecutive(list(results)) if is_noisy else [[position] for position in results]:
                name = _label(positions)
                got, want = (np.stack([side[each].ravel() for each in positions]) for side in (results, wanted))
                expected[name] = want = want.astype(FLOAT32)
                if lack := lack_of_signal(want):
                    blind_spots[name] = f"{lack} in the source"
                differences[name] = (_measure_noisy if is_noisy else measure)(got, want, tolerance)
        return Series(Trial({}, [], expected, differences), [differences], blind_spots, replay=None)

    def _given_text(self, calls: Sequence[_Call], tokens: Array) -> tuple[Array, dict[int, Array]]:
        """Return `tokens`, and the source's logits at the last position of each call."""
        steps = [call.positions for call in calls]
        results = self._run_source(FedBack(OnnxRuntime(), States(self.feedback)), steps, tokens)
        return tokens, {positions[-1]: logits for positions, logits in zip(steps, results, strict=False)}

    def _sampled_text(self, calls: Sequence[_Call], start: Array) -> tuple[Array, dict[int, Array]]:
        """Return a text that the source writes from the first token of `start`, and its logits at each position.

        A rounded model is judged on such a text, since on random tokens a little noise can change a whole prediction.
        """
        length, tokens_input = calls[-1].positions.stop, self.input_names.index(self.ports.tokens)
        sampler = TextSampler(FedBack(OnnxRuntime(), States(self.feedback)), tokens_input, length)
        results = self._run_source(sampler, [range(position, position + 1) for position in range(length)], start)
        return np.array([results[::2]], INT32), dict(enumerate(results[1::2]))

    def _run_source(self, runner: Runner, steps: Sequence[range], tokens: Array) -> list[Array]:
        ports, inputs = self.ports, self.source.inputs

        def feeds(positions: range) -> list[Array]:
            arrays = {cache.past: np.zeros(cache.shape) for cache in ports.caches}
            arrays |= {name: np.ones((1, positions.stop)) for name in ports.masks}
            arrays |= {name: np.array(positions, ndmin=rank) for name, rank in ports.positions.items()}
            arrays[ports.tokens] = tokens[:, positions]
            return [arrays[each.name].astype(declared_type(each.type.tensor_type.elem_type)) for each in inputs]

        try:
            with as_file(self.source.model) as path:
                return list(runner.execute(path, map(feeds, steps)))
        except RunError as error:
            raise UnverifiableError(f"cannot verify against the source: {error}") from error

    def _run_file(self, decode: Converted, calls: Sequence[_Call], tokens: Array) -> Iterator[tuple[int, Array]]:
        """Yield the position and the logits of each decode step."""
        first_input = len(STEP_INPUTS)
        caches = [np.zeros([size or 0 for size in cache.shape], FLOAT32) for cache in decode.inputs[first_input:]]
        for signature, group in itertools.groupby(calls, key=lambda call: call.signature):
            steps = [call.positions for call in group]
            places = [np.array(step, INT32) for step in steps]
            runs = [[tokens[:, each], each, causal_mask(each, self.context), *caches] for each in places]
            first_output = 1 if signature == DECODE else 0  # Only the decode step gives logits.
            states = States({first_input + index: first_output + index for index in range(len(caches))})
            results = list(decode.at(signature).on(FedBack(decode.runner, states)).run(runs))
            if signature == DECODE:
                yield from zip((step.start for step in steps), results, strict=False)
            caches = results[-len(caches) :]


def _plan_texts(lengths: Mapping[str, int], context: int, step_count: int) -> list[list[_Call]]:
    """Plan a call of each signature of these lengths, each followed by decode steps, in as few texts as fit."""
    texts: list[list[_Call]] = [[]]
    for signature, length in lengths.items():
        start = texts[-1][-1].positions.stop if texts[-1] else 0
        if start + length >= context:
            texts.append([])
            start = 0
        end = start + length
        texts[-1].append(_Call(signature, range(start, end)))
        for position in range(end, min(end + step_count, context)):
            texts[-1].append(_Call(DECODE, range(position, position + 1)))
    return texts


def _consecutive(positions: Sequence[int]) -> list[list[int]]:
    groups = itertools.groupby(enumerate(positions), key=lambda pair: pair[1] - pair[0])
    return [[position for _, position in group] for _, group in groups]


def _label(positions: Sequence[int]) -> str:
    first, last = positions[0], positions[-1]
    return f"logits at position {first}" if first == last else f"logits at positions {first} to {last}"


@np.errstate(invalid="ignore")
def _measure_noisy(got: Array, want: Array, tolerance: float) -> Difference:
    """Measure rows of logits as the quantizer does, by their values and by their distributions. The lower SQNR counts.

    A shift of a whole row is no noise, since a softmax ignores it.
    """
    ours, theirs = _centred(got), _centred(want)
    difference = measure(ours, theirs, tolerance)
    if not difference.is_numeric:
        return difference
    figures = sqnr_of_values([want + (ours - theirs)], [want]), sqnr_of_logits([got], [want])
    return replace(difference, sqnr=min((each for each in figures if each is not None), default=difference.sqnr))


def _centred(logits: Array) -> Array:
    """Subtract each row's mean, which a softmax ignores. It is often so large that any logits would agree to 20 dB."""
    is_ordinary = np.abs(logits) < SMALLEST_FILL  # A larger logit only rules its token out.
    sums = logits.sum(-1, keepdims=True, where=is_ordinary)
    return np.asarray(logits - sums / np.maximum(is_ordinary.sum(-1, keepdims=True), 1), FLOAT32)
