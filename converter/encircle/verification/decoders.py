"""Supplies the trial for a decoder with a fixed cache: both sides read the same tokens, each with its own cache."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from encircle.analysis.masks import SMALLEST_FILL
from encircle.errors import OptionError
from encircle.fidelity.figures import sqnr_of_logits, sqnr_of_values
from encircle.frontend.decoder.input_roles import find_roles
from encircle.frontend.decoder.merged import branch_of
from encircle.frontend.decoder.signature import lower_step, step_inputs
from encircle.frontend.lowering.lower import lower
from encircle.frontend.lowering.tensors import declared_type
from encircle.frontend.onnx.saving import as_file
from encircle.ir import FLOAT32, INT32, Array
from encircle.runtimes.fed_back import FedBack, TextSampler
from encircle.runtimes.onnx_runtime import OnnxRuntime
from encircle.runtimes.runner import RunError, States
from encircle.runtimes.samples import Data, Feeds, repeatable
from encircle.verification.converted_file import DECODE, ENCODE, Converted
from encircle.verification.difference import Difference, lack_of_signal, measure
from encircle.verification.encoders import Encoding
from encircle.verification.source_model import Source, UnverifiableError
from encircle.verification.trial import Badness, Series, Trial

_DECODE_STEPS, _NOISY_DECODE_STEPS = 4, 48
_MOST_CALLS_TO_A_WINDOW = 128
_CONTEXT_OF_STATES = 256
"""A decoder that has only states has no limit, so its texts are planned for this one."""
_GIVEN = np.empty(0)
"""This stands in a run for an input that the runner holds already."""


class _Call(NamedTuple):
    """One run of a signature, which reads the tokens at these positions."""

    signature: str
    positions: range
    is_judged: bool = False


class DecoderTrials:
    """A trial whose outputs are the logits of a few decode steps after each prefill, for each sample of an encoder."""

    def __init__(self, source: Source, decode: Converted, encoding: Encoding | None, data: Data | None) -> None:
        """`decode` is the file at its decode step. `data` holds inputs for the encoder."""
        inputs, outputs = ({port.name: port for port in side} for side in (decode.inputs, decode.outputs))
        if data is not None and not encoding:
            raise OptionError("a decoder with a fixed cache does not take --data")
        if ENCODE in decode.other_signatures and not encoding:
            raise OptionError("the file holds an encoder-decoder, so give the folder that it was converted from")
        self.source = Source(branch_of(source.model, with_past=True))
        self.encoding, self.data = encoding, None if data is None else repeatable(data)
        self.are_seeded = encoding is not None and data is None
        self.context = inputs["mask"].shape[-1] or 0 if "mask" in inputs else _CONTEXT_OF_STATES
        self.vocabulary = decode.outputs[0].shape[-1] or 0
        prefills = [name for name in decode.other_signatures if name != ENCODE]
        self.prefills = {name: decode.at(name).inputs[0].shape[-1] or 0 for name in prefills}
        self.carried = [name for name in inputs if name in outputs]

        model, crossing = self.source.model, encoding.crossing() if encoding else {}
        self.ports = find_roles(lower(model, float32=True), crossing)
        step = lower_step(model, self.ports, 1, self.context, with_logits=True, crossing=crossing)
        self.reach, self.input_names = step.reach, [value.name for value in self.source.inputs]
        self.feedback = {
            self.input_names.index(past): self.source.outputs.index(present) for past, present in step.presents.items()
        }

    def in_words(self, is_noisy: bool) -> str:
        text = "the source's own text" if is_noisy else "seeded tokens"
        return f"{'seeded' if self.are_seeded else 'the given'} inputs and {text}" if self.encoding else text

    def run(self, converted: Converted, tolerance: float, badness: Badness, *, is_noisy: bool) -> Series:
        samples: Iterator[Feeds] = self.encoding.samples(self.data) if self.encoding else iter([{}])
        trials = [self._trial(converted, sample, tolerance, is_noisy) for sample in samples]
        worst = max(trials, key=badness)
        lacks = {name: lack_of_signal(want) for name, want in worst.expected.items()}
        blind_spots = {name: f"{lack} in the source" for name, lack in lacks.items() if lack}
        return Series(worst, [trial.outputs for trial in trials], blind_spots, replay=None)

    def _trial(self, converted: Converted, sample: Feeds, tolerance: float, is_noisy: bool) -> Trial:
        seeded = np.random.default_rng(0).integers(0, self.vocabulary, (1, self.context), INT32)
        expected, differences = {}, {}
        step_count, reach = (_NOISY_DECODE_STEPS, 0) if is_noisy else (_DECODE_STEPS, self.reach)
        for calls in _plan_texts(self.prefills or {DECODE: 1}, self.context, step_count, reach):
            tokens, wanted = self._source_text(calls, seeded, sample, is_sampled=is_noisy)
            results = dict(self._run_file(converted, calls, tokens, sample))
            # Noise falls unevenly on the steps, so those after one prefill are judged together.
            for positions in _consecutive(list(results)) if is_noisy else [[position] for position in results]:
                name = _label(positions)
                got, want = (np.stack([side[each].ravel() for each in positions]) for side in (results, wanted))
                expected[name] = want = want.astype(FLOAT32)
                differences[name] = (_measure_noisy if is_noisy else measure)(got, want, tolerance)
        return Trial(sample, [], expected, differences)

    def _source_text(
        self, calls: Sequence[_Call], seeded: Array, sample: Feeds, *, is_sampled: bool
    ) -> tuple[Array, dict[int, Array]]:
        """Return a text, and the source's logits at the last position of each call.

        The text is `seeded`, or else the source samples it from there. A rounded model is judged on such a text, since
        on random tokens a little noise can change a whole prediction.
        """
        tokens, steps = seeded.copy(), [call.positions for call in calls]
        if is_sampled:
            steps = [range(position, position + 1) for position in range(steps[-1].stop)]
        logits, start = {}, {each.past: np.zeros(each.shape) for each in self.ports.carried}
        try:
            if self.encoding:
                tokens[0, 0] = self.encoding.start_token(self.vocabulary)
                logits[0], start = self.encoding.run_source(sample, tokens[0, 0])
                tokens[0, 1], steps = logits[0].argmax(), steps[1:]
            results = self._run_source(start, steps, tokens, is_sampled=is_sampled)
        except RunError as error:
            raise UnverifiableError(f"cannot verify against the source: {error}") from error
        if is_sampled:
            tokens[0, steps[0].start : steps[-1].stop], results = results[::2], results[1::2]
        return tokens, logits | {positions[-1]: each for positions, each in zip(steps, results, strict=False)}

    def _run_source(self, start: Feeds, steps: Sequence[range], tokens: Array, *, is_sampled: bool) -> list[Array]:
        """Run the steps from the inputs in `start`, which are fed back or stay as they are."""
        ports, index_of = self.ports, self.input_names.index
        types = {each.name: declared_type(each.type.tensor_type.elem_type) for each in self.source.inputs}

        def feeds(positions: range) -> list[Array]:
            arrays = dict.fromkeys(start, _GIVEN)
            length = positions.stop if ports.masks_span_past else len(positions)
            arrays |= {name: np.ones((1, length)) for name in ports.masks}
            arrays |= {name: np.array(positions, ndmin=rank) for name, rank in ports.positions.items()}
            arrays[ports.tokens] = tokens[:, positions]
            return [arrays[name].astype(dtype) for name, dtype in types.items()]

        given = {index_of(name): array.astype(types[name]) for name, array in start.items()}
        fed_back = FedBack(OnnxRuntime(), States(self.feedback), given)
        runner = TextSampler(fed_back, index_of(ports.tokens), len(steps)) if is_sampled else fed_back
        with as_file(self.source.model) as path:
            return list(runner.execute(path, map(feeds, steps)))

    def _run_file(
        self, decode: Converted, calls: Sequence[_Call], tokens: Array, sample: Feeds
    ) -> Iterator[tuple[int, Array]]:
        """Yield the position and the logits of each decode step that is judged."""
        held = {port.name: np.zeros([size or 0 for size in port.shape], FLOAT32) for port in decode.inputs}
        held = {name: held[name] for name in self.carried}
        if self.encoding:
            held |= self.encoding.run_file(decode.runner, sample)
        for signature, group in itertools.groupby(calls, key=lambda call: call.signature):
            file, own_calls = decode.at(signature), list(group)
            inputs, outputs = ([port.name for port in side] for side in (file.inputs, file.outputs))
            steps = [step_inputs(tokens, call.positions, self.context) for call in own_calls]
            if lacking := [name for name in inputs if name not in held and name not in steps[0]]:
                raise RunError(f"nothing gives its input '{lacking[0]}'")
            states = States({inputs.index(name): outputs.index(name) for name in self.carried})
            given = {index: held[name] for index, name in enumerate(inputs) if name in held}
            runs = [[step.get(name, _GIVEN) for name in inputs] for step in steps]
            results = list(file.on(FedBack(decode.runner, states, given)).run(runs))
            if signature == DECODE:  # Only the decode step gives logits.
                pairs = zip(own_calls, results, strict=False)
                yield from ((call.positions.start, logits) for call, logits in pairs if call.is_judged)
            held |= zip(self.carried, results[-len(self.carried) :], strict=True)


def _plan_texts(lengths: Mapping[str, int], context: int, step_count: int, reach: int) -> list[list[_Call]]:
    """Plan a call of each signature of these lengths, each followed by decode steps, in as few texts as fit.

    The last text then goes on until it is longer than `reach`, so that a sliding window has something to hide.
    """
    texts: list[list[_Call]] = [[]]

    def end() -> int:
        return texts[-1][-1].positions.stop if texts[-1] else 0

    def read(signature: str, length: int, *, is_judged: bool) -> None:
        if end() + length <= context:
            texts[-1].append(_Call(signature, range(end(), end() + length), is_judged))

    for signature, length in lengths.items():
        if end() + length >= context:
            texts.append([])
        read(signature, length, is_judged=True)
        for _ in range(step_count):
            read(DECODE, 1, is_judged=True)
    if end() <= reach <= end() + _MOST_CALLS_TO_A_WINDOW * max(lengths.values()):
        signature = max(lengths, key=lengths.__getitem__)
        while end() < reach:
            fits = end() + lengths[signature] < context
            read(signature if fits else DECODE, lengths[signature] if fits else 1, is_judged=False)
        for _ in range(step_count):
            read(DECODE, 1, is_judged=True)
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
