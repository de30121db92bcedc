"""--verify for a decoder: both sides read the same tokens, each with its own cache, and their logits are compared."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from encircle.frontend.decoder.input_roles import Ports, find_ports
from encircle.frontend.decoder.signature import Step, lower_step
from encircle.frontend.lowering.lower import lower
from encircle.frontend.lowering.tensors import declared_type
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.saving import as_file
from encircle.ir.dtypes import FLOAT32, INT32, Array
from encircle.runtimes.fed_back import FedBack, Writer
from encircle.runtimes.litert_gpu import NoAdapterError
from encircle.runtimes.onnx_runtime import OnnxRuntime
from encircle.runtimes.runner import RunError, Runner
from encircle.verification.converted_file import Converted
from encircle.verification.difference import Difference, lack_of_signal, measure
from encircle.verification.precisions import judge_without_gpu
from encircle.verification.quantized_judge import LOWEST_SNR
from encircle.verification.source_model import Source, UnverifiableError
from encircle.verification.verdict import FLOAT16_TOLERANCE, TOLERANCE, Verdict, has_noise

_DECODE_STEPS = 4
_HIDDEN = -1e30
_BANNED = 1e4  # logits of this size rule a token out
_LOWEST_SNR_OF_4_BITS = 3.0  # a small model keeps about 8 dB, and unrelated logits have -3
Calls = list[tuple[str, range]]
"""A signature, and the positions of the tokens that it reads."""
Logits = dict[int, Array]
"""By position."""


def plan_calls(lengths: Mapping[str, int], context: int) -> list[Calls]:
    """Texts in which each prefill is followed by decode steps. They are one text if that fits."""
    texts: list[Calls] = [[]]
    for name in [name for name in lengths if name != "decode"] or ["decode"]:
        start = texts[-1][-1][1].stop if texts[-1] else 0
        if start + lengths[name] >= context:
            texts, start = [*texts, []], 0
        end = start + lengths[name]
        texts[-1].append((name, range(start, end)))
        texts[-1] += [("decode", range(at, at + 1)) for at in range(end, min(end + _DECODE_STEPS, context))]
    return texts


def judge_decoder(model: Model, decode: Converted, float32: bool) -> Verdict:
    """Compare a decoder with a file that has a fixed cache. `decode` is the file at its decode step."""
    context, vocabulary = decode.inputs[2].shape[-1], decode.outputs[0].shape[-1]
    assert context and vocabulary
    lengths = {"decode": 1} | {name: decode.at(name).inputs[0].shape[-1] or 0 for name in decode.other_signatures}
    ports = find_ports(lower(model, float32=float32))
    step = lower_step(model, ports, 1, context, with_logits=True)
    return Comparison(model, ports, step, decode).verdict(lengths, context, vocabulary)


class Comparison:
    def __init__(self, model: Model, ports: Ports, decode: Step, file: Converted) -> None:
        self.source, self.ports, self.decode, self.file = Source(model), ports, decode, file

    def verdict(self, lengths: Mapping[str, int], context: int, vocabulary: int) -> Verdict:
        def judge_on(runner: Runner) -> Verdict:
            return self._verdict_on(self.file.on(runner), lengths, context, vocabulary)

        try:
            return judge_on(self.file.runner)
        except NoAdapterError:
            return judge_without_gpu(judge_on)

    def _verdict_on(self, file: Converted, lengths: Mapping[str, int], context: int, vocabulary: int) -> Verdict:
        source, runner = self.source, file.runner
        is_half, is_noisy = source.has_float16(), has_noise(source, file) or runner.half
        tolerance = max(FLOAT16_TOLERANCE if is_half else TOLERANCE, runner.tolerance)
        verdict = Verdict(file.runtime_title, is_noisy, LOWEST_SNR if is_noisy else tolerance)
        seeded = np.random.default_rng(0).integers(0, vocabulary, (1, context), INT32)
        outputs, blank = {}, []
        for calls in plan_calls(lengths, context):
            tokens, wanted = (self._written_by_source if is_noisy else self._read_by_source)(calls, seeded)
            try:
                for at, got in self._by_file(file, calls, tokens, context):
                    name = f"logits at position {at}"
                    outputs[name] = _difference(got, wanted[at], tolerance, is_noisy)
                    if lack_of_signal(wanted[at]):
                        blank.append(name)
            except RunError as error:
                verdict.failure = f"the converted model fails: {error}"
                return verdict
        verdict.outputs = outputs
        if blank:
            steps = f"{len(blank)} of {len(outputs)} steps"
            verdict.leave_unjudged(blank, f"the source's logits are almost zero or not finite in {steps}")
        _decide(verdict, _LOWEST_SNR_OF_4_BITS if file.holds_4_bit_weights() else LOWEST_SNR)
        verdict.conclude(outputs)
        return verdict

    def _read_by_source(self, calls: Calls, tokens: Array) -> tuple[Array, Logits]:
        steps = [places for _, places in calls]
        results = self._by_source(self._fed_back(), steps, tokens)
        return tokens, {places[-1]: logits for places, logits in zip(steps, results, strict=False)}

    def _written_by_source(self, calls: Calls, start: Array) -> tuple[Array, Logits]:
        """Its own text, as on tokens that are no language a little noise can change a whole prediction."""
        length, place = calls[-1][1].stop, [each.name for each in self.source.inputs].index(self.ports.tokens)
        steps = [range(at, at + 1) for at in range(length)]
        results = self._by_source(Writer(self._fed_back(), place, length), steps, start)
        return np.array([results[::2]], INT32), dict(enumerate(results[1::2]))

    def _fed_back(self) -> FedBack:
        inputs, presents = self.source.inputs, self.decode.presents
        outputs = [value.name for value in self.source.model.proto.graph.output]
        states = {at: outputs.index(presents[each.name]) for at, each in enumerate(inputs) if each.name in presents}
        return FedBack(OnnxRuntime(), states)

    def _by_source(self, runner: Runner, steps: Sequence[range], tokens: Array) -> list[Array]:
        ports, inputs = self.ports, self.source.inputs

        def feeds(places: range) -> list[Array]:
            arrays = {cache.past: np.zeros(cache.shape) for cache in ports.caches}
            arrays |= {name: np.ones((1, places.stop)) for name in ports.masks}
            arrays |= {name: np.array(places, ndmin=rank) for name, rank in ports.positions.items()}
            arrays[ports.tokens] = tokens[:, places]
            return [arrays[each.name].astype(declared_type(each.type.tensor_type.elem_type)) for each in inputs]

        try:
            with as_file(self.source.model) as path:
                return list(runner.execute(path, map(feeds, steps)))
        except RunError as error:
            raise UnverifiableError(f"the source gives nothing to compare with: {error}") from error

    def _by_file(self, decode: Converted, calls: Calls, tokens: Array, context: int) -> Iterator[tuple[int, Array]]:
        """The position and the logits of each decode step."""
        caches: Sequence[Array] = [np.zeros(cache.shape_at(context), FLOAT32) for cache in self.ports.caches]
        for name, group in itertools.groupby(calls, key=lambda call: call[0]):
            steps = [places for _, places in group]
            runs = [[tokens[:, at], np.array(at, INT32), _mask(at, context), *caches] for at in steps]
            first = len(runs[0]) - len(caches)
            states = {first + number: number + (name == "decode") for number in range(len(caches))}
            file = decode if name == "decode" else decode.at(name)
            results = list(file.on(FedBack(file.runner, states)).run(runs))
            if name == "decode":
                yield from zip((places.start for places in steps), results, strict=False)
            caches = results[-len(caches) :]


def _difference(got: Array, want: Array, tolerance: float, is_noisy: bool) -> Difference:
    """A softmax ignores the logits' mean. It is often so large that unrelated logits would agree to 20 dB."""
    got, want = got.ravel(), want.ravel().astype(FLOAT32)
    return measure(_centred(got), _centred(want), tolerance) if is_noisy else measure(got, want, tolerance)


def _centred(logits: Array) -> Array:
    ordinary = logits[np.abs(logits) < _BANNED]
    return np.asarray(logits - ordinary.sum() / max(ordinary.size, 1), FLOAT32)


def _decide(verdict: Verdict, lowest_snr: float) -> None:
    for name, difference in verdict.outputs.items():
        if not (difference.snr >= lowest_snr if verdict.quantized else difference.agrees):
            verdict.failure = f"the {name} differ from the source's: {difference.description}"
            return
    if noisy := [name for name, each in verdict.outputs.items() if verdict.quantized and each.snr < LOWEST_SNR]:
        verdict.leave_unjudged(
            noisy,
            f"{len(noisy)} of {len(verdict.outputs)} steps keep less than {LOWEST_SNR:.0f} dB, which weights"
            " of 4 bits can cause: check the model's answers, or round its weights less",
        )


def _mask(places: range, context: int) -> Array:
    return np.where(np.arange(context) > np.array(places)[:, None], _HIDDEN, 0).astype(FLOAT32)[None, None]
