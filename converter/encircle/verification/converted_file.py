"""Reads the file under test, finds the ONNX tensors that it holds, and runs it."""

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.describe import alone, described, signatures_of, subgraph_of
from encircle.backends.flatbuffer.encode import ORDER_MARK
from encircle.backends.flatbuffer.fake_quantized import fake_quantized, follows_ones_conventions, has_scales
from encircle.backends.flatbuffer.metadata import MEMORY_PLAN, RECORD, entries_of, recorded_interface
from encircle.backends.flatbuffer.norms_as_builtins import spell_out_norms
from encircle.backends.flatbuffer.schema import (
    TFLITE,
    Schema,
    Table,
    dimensions,
    new_operator,
    operator_names,
    text,
    vector,
)
from encircle.backends.flatbuffer.translate import translate
from encircle.errors import OptionError, UnsupportedError
from encircle.files import writing
from encircle.ir import Array, DType
from encircle.runtimes.compiled_model import Compiled
from encircle.runtimes.devices import Onert
from encircle.runtimes.litert import LiteRT
from encircle.runtimes.runner import RunError, Runner, Runs, Signature
from encircle.runtimes.timing import Job
from encircle.targets.workarounds.compiled_model import MAX_RANK
from encircle.verification.fixed_random import file_with_fixed_draws

DECODE, ENCODE = "decode", "encode"
_CARRIED = ("kv_cache_k_0", "k_cache_0", "state_0")
"""A decoder with a fixed cache has one of these both as an input and as an output."""
_EXACT = ("DEQUANTIZE", "GATHER")


@dataclass(frozen=True)
class Tensor:
    """A tensor of the main subgraph. A dynamic dimension is None, and so is `scale` unless it is quantized."""

    index: int
    name: str
    signature_key: str
    type: str
    shape: tuple[int | None, ...]
    scale: Array | None
    zero_point: Array

    @property
    def dtype(self) -> DType:
        try:
            return np.dtype(self.type)
        except TypeError:
            raise UnsupportedError(f"tensor '{self.name}' is of type {self.type}, which cannot be verified") from None

    def real(self, stored: Array) -> Array:
        """Dequantize values of this tensor."""
        if self.scale is None or stored.dtype.kind == "f":
            return stored
        return np.asarray((stored.astype(np.float32) - self.zero_point) * self.scale, np.float32)

    def stored(self, values: Array) -> Array:
        """Quantize or cast real values to this tensor's type."""
        if self.scale is not None and values.dtype.kind == "f" and self.dtype.kind != "f":
            limits = np.iinfo(self.type)
            values = np.clip(np.rint(values / self.scale) + self.zero_point, limits.min, limits.max)
        return np.asarray(values).astype(self.dtype)


@dataclass(frozen=True)
class Probe:
    """A tensor that holds the ONNX tensor `name`, transposed by `order`."""

    name: str
    order: tuple[int, ...]
    tensor: Tensor


class Converted:
    """A converted file, seen at one signature: the first, or the one that `at` picks."""

    _is_changed = False

    def __init__(self, path: Path, schema: Schema | None, runner: Runner | None) -> None:
        """Without a `runner`, run GGML weights on onert and all else on LiteRT, with XNNPACK only for TFLite."""
        self.path = path
        self._schema, self._whole, self._all_buffers = container.read(path, schema)
        self._is_tflite = self._schema.identifier == TFLITE.identifier
        self._kinds = operator_names(self._schema, self._whole)
        self._signatures = signatures_of(self._whole)
        self.is_ours = text(self._whole.description).startswith("encircle")
        self._enter(next((name for name, each in self._signatures.items() if not subgraph_of(each)), None))
        litert = Compiled() if self._is_tflite else LiteRT(xnnpack=False)
        self.runner = runner or (Onert() if self._holds_ggml() else litert)
        self._needs_translation = not (self._is_tflite or self.runner.reads_circle)
        self._is_simulated = self._needs_translation and follows_ones_conventions(self._whole, self._schema)

    def _enter(self, name: str | None) -> None:
        signature = None if name is None else self._signatures[name]
        self._signature, self._subgraph = name, subgraph_of(signature)
        self.interface = recorded_interface(entries_of(self._whole, self._all_buffers, RECORD), name)
        self.other_signatures = [other for other in self._signatures if other != name]
        self._model, self._buffers = alone(self._schema, self._whole, self._all_buffers, self._subgraph)
        self._main = self._model.subgraphs[0]
        entries = (*(signature.inputs or ()), *(signature.outputs or ())) if signature else ()
        self._signature_keys = {entry.tensorIndex: text(entry.name) for entry in entries}
        self.inputs = [self._tensor(index) for index in vector(self._main.inputs)]
        self._all_outputs = [self._tensor(index) for index in vector(self._main.outputs)]
        counts = {name for axes in self.interface.counts.values() for name in axes.values()}
        self.outputs = [tensor for tensor in self._all_outputs if tensor.name not in counts]

    def names_inner_tensors(self) -> bool:
        return all(tensor.name for tensor in self._main.tensors or ())

    def name_tensors(self, names: Sequence[Sequence[str]]) -> None:
        """Give the tensors of each subgraph the names that a lean file has left out."""
        for subgraph, own in zip(self._whole.subgraphs, names, strict=False):
            for tensor, name in zip(subgraph.tensors, own, strict=True):
                tensor.name = name

    def at(self, signature: str) -> Self:
        if signature not in self._signatures:
            names = ", ".join(self._signatures) or "none"
            raise OptionError(f"--signature: {self.path} has no signature '{signature}'; it has {names}")
        other = copy.copy(self)
        other._enter(signature)
        return other

    def decode_step(self) -> Self | None:
        """Return this file at its decode step, if it has the interface that --context gives."""
        if not (self.is_ours and DECODE in self._signatures):
            return None
        decode = self.at(DECODE)
        inputs, outputs = ({tensor.name for tensor in side} for side in (decode.inputs, decode.outputs))
        return decode if "tokens" in inputs and not (inputs & outputs).isdisjoint(_CARRIED) else None

    def with_fixed_draws(self) -> Self:
        """Return a copy whose random operators draw a fixed number."""
        other = copy.copy(self)
        other._model, other._buffers = file_with_fixed_draws(self._model, self._buffers, self._schema)
        other._main, other._is_changed = other._model.subgraphs[0], True
        other._kinds = operator_names(self._schema, other._model)
        return other

    def ending_at(self, tensor: Tensor) -> Self:
        """Return a copy whose only output is this tensor."""
        other = copy.copy(self)
        other.outputs, other._all_outputs, other._is_changed = [tensor], [tensor], True
        return other

    def description(self) -> dict[str, Any]:
        """Describe the file as `inspect` does, but without the other signatures."""
        return described(self.path, self._schema, self._model, self._buffers)

    def on(self, runner: Runner) -> Self:
        """Return the same file on another runtime that reads its format."""
        other = copy.copy(self)
        other.runner = runner
        return other

    @property
    def runtime_title(self) -> str:
        translated = "read back from disk and translated to TFLite" if self._needs_translation else ""
        simulated = "in float with each tensor rounded as the file says" if self._is_simulated else ""
        remarks = ", ".join(filter(None, (translated, simulated, self.runner.remark)))
        return f"{self.runner.title} ({remarks})" if remarks else self.runner.title

    def run(self, runs: Runs, exposed: Sequence[Tensor] | None = None) -> Iterator[Array]:
        """Yield each output of each run, without its padding. With `exposed`, yield those tensors instead."""
        results = self._execute(runs, exposed)
        if exposed is not None or not self.interface.counts:
            yield from results
            return
        names = [tensor.name for tensor in self._all_outputs]
        while arrays := list(islice(results, len(names))):
            by_name = dict(zip(names, arrays, strict=True))
            yield from (self._rows_in_use(tensor, by_name) for tensor in self.outputs)

    def _rows_in_use(self, tensor: Tensor, results: Mapping[str, Array]) -> Array:
        array = results[tensor.name]
        for axis, name in self.interface.counts.get(tensor.name, {}).items():
            count = results[name].item() if name in results and results[name].size == 1 else None
            if isinstance(count, int) and 0 <= axis < array.ndim and count > array.shape[axis]:
                cause = f"'{name}' is {count}, and output '{tensor.name}' has room for {array.shape[axis]}"
                raise RunError(cause, hint="raise --max-length")
            if not (isinstance(count, int) and 0 <= axis < array.ndim and 0 <= count <= array.shape[axis]):
                raise RunError(f"'{name}' is {count}, which is no number of rows of output '{tensor.name}'")
            array, unused = np.split(array, [count], axis)
            if tensor.real(unused).any():
                raise RunError(f"the unused rows of output '{tensor.name}' are not zero")
        return array

    def _execute(self, runs: Runs, exposed: Sequence[Tensor] | None) -> Iterator[Array]:
        in_place = self._runner_in_place() if exposed is None and not self._is_changed else None
        if in_place and self._is_tflite and not in_place.reads_circle:
            yield from in_place.execute(self.path, runs)
            return
        with self._on_disk(in_place is not None, self._all_outputs if exposed is None else exposed) as path:
            yield from (self.runner if exposed is None else self.runner.for_inner_tensors()).execute(path, runs)

    @contextmanager
    def job(self, inputs: Sequence[Array]) -> Iterator[Job]:
        """Give a call of this signature for timing. It runs the file itself wherever the runtime can."""
        in_place = self._runner_in_place() is not None and not self._needs_translation
        with self._on_disk(in_place, self._all_outputs) as path:
            job = Job(self.runner, str(path), inputs, len(self._all_outputs))
            if in_place and self._subgraph and self._signature:
                keys = ([port.signature_key for port in side] for side in (self.inputs, self._all_outputs))
                job = job._replace(signature=Signature(self._signature, *keys), subgraph=self._subgraph)
            yield job

    @contextmanager
    def _on_disk(self, in_place: bool, outputs: Sequence[Tensor]) -> Iterator[Path]:
        """Give a link to the file, or a copy of this signature that the runtime can read."""
        suffix = ".tflite" if self._needs_translation or self._is_tflite else ".circle"
        with tempfile.TemporaryDirectory(prefix="encircle-") as folder:
            path = Path(folder, "model" + suffix)  # onert picks its loader by the suffix.
            with writing(path):
                if in_place and not self._needs_translation:
                    path.symlink_to(self.path.absolute())
                else:
                    self._write_copy(path, outputs)
            yield path

    def _runner_in_place(self) -> Runner | None:
        """Return a runner that runs this signature without a copy of the file, if there is one.

        A later signature with a state needs a copy, since LiteRT cannot always reset it.
        """
        if not self._subgraph:
            return self.runner
        inputs, outputs = ([port.signature_key for port in side] for side in (self.inputs, self._all_outputs))
        has_state = any(getattr(tensor, "isVariable", False) for tensor in self._all_tensors())
        if has_state or not (self._is_tflite and self._signature and all(inputs + outputs)):
            return None
        return self.runner.at(Signature(self._signature, inputs, outputs))

    def _write_copy(self, path: Path, outputs: Sequence[Tensor]) -> None:
        model, main, schema = copy.copy(self._model), copy.copy(self._main), self._schema
        model.subgraphs = [main, *model.subgraphs[1:]]
        main.outputs = [tensor.index for tensor in outputs]
        if getattr(model, "metadata", None):  # The plan lets later tensors overwrite those that are outputs now.
            model.metadata = [entry for entry in model.metadata if text(entry.name) != MEMORY_PLAN]
        if self.runner.reuses_outputs:
            self._copy_outputs(model, main)
        buffers = self._buffers
        if self._is_simulated:
            model, buffers = fake_quantized(model, buffers, schema)
        if self._needs_translation:
            model, buffers = spell_out_norms(model, buffers, schema)
            model, schema = translate(model, schema, TFLITE), TFLITE
        with path.open("wb") as file:
            container.write(file, schema, model, buffers)

    def _copy_outputs(self, model: Table, main: Table) -> None:
        """Make each output a copy that no operator reads, so that the runtime cannot reuse its memory."""
        main.tensors, main.operators = list(main.tensors), list(main.operators)
        for position, index in enumerate(main.outputs):
            tensor, main.outputs[position] = main.tensors[index], len(main.tensors)
            copying = partial(new_operator, self._schema, model, inputs=[index], output=len(main.tensors))
            main.tensors.append(tensor)
            if has_scales(tensor):
                main.operators.append(copying("RESHAPE", options="ReshapeOptions", newShape=dimensions(tensor)))
            else:
                main.operators.append(copying("CAST"))

    def probes(self, names: set[str]) -> dict[str, Probe]:
        """Find the first tensor that holds each of these ONNX tensors, for those that the file computes."""
        found: dict[str, Probe] = {}
        for operator in self._main.operators or ():
            for tensor in map(self._tensor, vector(operator.outputs)):
                name, axes = tensor.name, ""
                if name not in names:
                    name, _, axes = name.rpartition(ORDER_MARK)
                order = axes.split(",") if axes else []
                if name in names and all(map(str.isdecimal, order)):
                    found.setdefault(name, Probe(name, tuple(map(int, order)), tensor))
        return found

    def computes_quantized(self) -> bool:
        """Tell whether any operator computes on quantized tensors. Widening or looking up weights is exact."""
        for kind, inputs, outputs in self._operators():
            for tensor in inputs + outputs:
                if self._is_in_blocks(tensor) or (has_scales(tensor) and kind not in _EXACT):
                    return True
        return False

    def has_calibrated_tensors(self) -> bool:
        """Tell whether any operator's result has a fixed scale, and so a limited range."""
        return any(kind not in _EXACT and any(map(has_scales, outputs)) for kind, _, outputs in self._operators())

    def _operators(self) -> Iterator[tuple[str, list[Table], list[Table]]]:
        """Yield the kind, the inputs and the outputs of each operator in all subgraphs."""
        for graph in self._model.subgraphs:
            for operator in graph.operators or ():
                inputs = [graph.tensors[index] for index in vector(operator.inputs) if index >= 0]
                outputs = [graph.tensors[index] for index in vector(operator.outputs) if index >= 0]
                yield self._kinds[operator.opcodeIndex], inputs, outputs

    def loads_as_compiled_model(self) -> bool:
        """Tell whether no signature has a variable or a tensor of too many axes."""
        tensors = (tensor for graph in self._whole.subgraphs for tensor in graph.tensors or ())
        return not any(getattr(each, "isVariable", False) or len(dimensions(each)) > MAX_RANK for each in tensors)

    def holds_integer_weights(self) -> bool:
        return any(tensor.buffer and has_scales(tensor) for tensor in self._all_tensors())

    def holds_float16(self) -> bool:
        return any(self._type_of(tensor) == "FLOAT16" for tensor in self._all_tensors())

    def _holds_ggml(self) -> bool:
        return any(self._type_of(tensor).startswith("GGML") for tensor in self._all_tensors())

    def _is_in_blocks(self, tensor: Table) -> bool:
        details = getattr(getattr(tensor, "quantization", None), "details", None)
        return details is not None or self._type_of(tensor).startswith("GGML")

    def _type_of(self, tensor: Table) -> str:
        return self._schema.name("TensorType", tensor.type)

    def _all_tensors(self) -> Iterator[Table]:
        return (tensor for graph in self._model.subgraphs for tensor in graph.tensors or ())

    def calibrated_range(self, port: Tensor) -> tuple[float, float] | None:
        """Return the range that an input can take without being clipped, if it is quantized on its way in."""
        tensor = port
        for operator in self._main.operators or ():
            kind = self._kinds[operator.opcodeIndex]
            moves_on = kind in ("QUANTIZE", "TRANSPOSE", "RESHAPE", "PAD") and tensor.index == operator.inputs[0]
            if moves_on and tensor.scale is None:
                tensor = self._tensor(operator.outputs[0])
        if tensor.scale is None or tensor.scale.size > 1 or tensor.dtype.kind == "f":
            return None
        limits = np.iinfo(tensor.type)
        low, high = tensor.real(np.array([limits.min, limits.max])).tolist()
        return low, high

    def _tensor(self, index: int) -> Tensor:
        table = self._main.tensors[index]
        shape = tuple(None if size < 0 else size for size in dimensions(table))
        scale: Array | None = None
        zero_point: Array = np.zeros((), np.float32)
        if has_scales(table):
            quantization = table.quantization
            trailing = len(shape) - quantization.quantizedDimension - 1
            spread = (-1,) + (1,) * trailing if len(quantization.scale) > 1 else ()
            scale = np.array(quantization.scale, np.float32).reshape(spread)
            zero_point = np.resize(np.array(vector(quantization.zeroPoint), np.float32), scale.shape)
        type_name = self._type_of(table).lower()
        return Tensor(index, text(table.name), self._signature_keys.get(index, ""), type_name, shape, scale, zero_point)
