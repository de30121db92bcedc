"""--verify for a decoder: both sides read the same tokens, each with its own cache, and their logits are compared."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from encircle.ir.dtypes import FLOAT32, INT32, Array
from encircle.language.ports import Ports
from encircle.language.step import Step
from encircle.lowering.tensors import declared_type
from encircle.onnx_tools.files.save import as_file
from encircle.onnx_tools.model import Model
from encircle.runtimes.runner import RunError
from encircle.runtimes.runners.fed_back import FedBack
from encircle.runtimes.runners.onnxruntime import OnnxRuntime
from encircle.verification.converted import Converted
from encircle.verification.difference import measure
from encircle.verification.noise import LOWEST_SNR
from encircle.verification.source import Source, UnverifiableError
from encircle.verification.verdict import FLOAT16_TOLERANCE, TOLERANCE, Verdict, has_noise

_DECODE_STEPS = 4
_HIDDEN = -1e30
Calls = list[tuple[str, range]]
"""A signature, and the positions of the tokens that it reads."""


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


class Comparison:
    def __init__(self, model: Model, ports: Ports, decode: Step, file: Converted) -> None:
        self.source, self.ports, self.decode, self.file = Source(model), ports, decode, file

    def verdict(self, lengths: Mapping[str, int], context: int, vocabulary: int) -> Verdict:
        source, runner = self.source, self.file.runner
        is_half, is_noisy = source.has_float16(), has_noise(source, self.file) or runner.half
        tolerance = max(FLOAT16_TOLERANCE if is_half else TOLERANCE, runner.tolerance)
        verdict = Verdict(self.file.runtime_title, is_noisy, LOWEST_SNR if is_noisy else tolerance)
        tokens, outputs = np.random.default_rng(0).integers(0, vocabulary, (1, context), INT32), {}
        for calls in plan_calls(lengths, context):
            wanted = self._by_source(calls, tokens)
            try:
                got = list(self._by_file(calls, tokens, context))
            except RunError as error:
                verdict.failure = f"the converted model fails: {error}"
                return verdict
            steps = [places.start for name, places in calls if name == "decode"]
            for at, ours, theirs in zip(steps, got, wanted, strict=True):
                outputs[f"logits at position {at}"] = measure(ours.ravel(), theirs.ravel().astype(FLOAT32), tolerance)
        verdict.outputs = outputs
        for name, difference in outputs.items():
            if not (difference.snr >= LOWEST_SNR if is_noisy else difference.agrees):
                verdict.failure = f"the {name} differ from the source's: {difference.description}"
                break
        return verdict

    def _by_source(self, calls: Calls, tokens: Array) -> list[Array]:
        ports, inputs = self.ports, self.source.inputs
        outputs = [value.name for value in self.source.model.proto.graph.output]
        presents = self.decode.presents
        states = {at: outputs.index(presents[each.name]) for at, each in enumerate(inputs) if each.name in presents}

        def feeds(places: range) -> list[Array]:
            arrays = {cache.past: np.zeros(cache.shape) for cache in ports.caches}
            arrays |= {name: np.ones((1, places.stop)) for name in ports.masks}
            arrays |= {name: np.array(places, ndmin=rank) for name, rank in ports.positions.items()}
            arrays[ports.tokens] = tokens[:, places]
            return [arrays[each.name].astype(declared_type(each.type.tensor_type.elem_type)) for each in inputs]

        try:
            with as_file(self.source.model) as path:
                results = list(FedBack(OnnxRuntime(), states).execute(path, [feeds(places) for _, places in calls]))
        except RunError as error:
            raise UnverifiableError(f"the source gives nothing to compare with: {error}") from error
        return [logits for (name, _), logits in zip(calls, results, strict=False) if name == "decode"]

    def _by_file(self, calls: Calls, tokens: Array, context: int) -> Iterator[Array]:
        caches: Sequence[Array] = [np.zeros(cache.shape_at(context), FLOAT32) for cache in self.ports.caches]
        for name, group in itertools.groupby(calls, key=lambda call: call[0]):
            runs = [[tokens[:, at], np.array(at, INT32), _mask(at, context), *caches] for _, at in group]
            first = len(runs[0]) - len(caches)
            states = {first + number: number + (name == "decode") for number in range(len(caches))}
            file = self.file if name == "decode" else self.file.at(name)
            results = list(file.on(FedBack(file.runner, states)).run(runs))
            yield from results[: -len(caches)]
            caches = results[-len(caches) :]


def _mask(places: range, context: int) -> Array:
    return np.where(np.arange(context) > np.array(places)[:, None], _HIDDEN, 0).astype(FLOAT32)[None, None]
