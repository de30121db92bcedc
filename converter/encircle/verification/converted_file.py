"""The file under test: its inputs and outputs, the ONNX tensors that it holds, and how it is run."""

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.describe import alone, described, signatures_of, subgraph_of
from encircle.backends.flatbuffer.encode import ORDER_MARK
from encircle.backends.flatbuffer.metadata import RECORD, entries_of, recorded_edge
from encircle.backends.flatbuffer.norms_as_builtins import spell_out_norms
from encircle.backends.flatbuffer.schema import (
    TFLITE,
    Schema,
    Table,
    builtin_name,
    dimensions,
    operator_code,
    text,
    vector,
)
from encircle.backends.flatbuffer.translate import translate
from encircle.errors import OptionError, UnsupportedError
from encircle.files import writing
from encircle.ir.dtypes import Array, DType
from encircle.runtimes.devices import Onert
from encircle.runtimes.litert import LiteRT
from encircle.runtimes.runner import RunError, Runner, Runs, Signature
from encircle.verification.fixed_random import file_with_fixed_draws

DECODE = "decode"
STEP_INPUTS = ["tokens", "input_pos", "mask"]
"""Each signature of a decoder with a fixed cache takes these inputs, and then the caches."""
_EXACT = ("DEQUANTIZE", "GATHER")


@dataclass(frozen=True)
class Tensor:
    """A tensor of the main subgraph. An open size is None, and `scale` is None unless it is quantized."""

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
        if self.scale is None or stored.dtype.kind == "f":
            return stored
        return np.asarray((stored.astype(np.float32) - self.zero_point) * self.scale, np.float32)

    def stored(self, values: Array) -> Array:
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
    """A file, as its first subgraph. `at` gives it as another signature."""

    _is_changed = False

    def __init__(self, path: Path, schema: Schema | None, runner: Runner | None) -> None:
        """Without a `runner` it runs on LiteRT, which uses XNNPACK for a TFLite file only. Only onert reads GGML."""
        self.path = path
        self._schema, self._whole, self._all_buffers = container.read(path, schema)
        self._is_tflite = self._schema.identifier == TFLITE.identifier
        self._kinds = [builtin_name(self._schema, code) for code in self._whole.operatorCodes or ()]
        self._signatures = signatures_of(self._whole)
        self.is_ours = text(self._whole.description).startswith("encircle")
        self._enter(next((name for name, each in self._signatures.items() if not subgraph_of(each)), None))
        self.runner = runner or (Onert() if self._holds_ggml() else LiteRT(xnnpack=self._is_tflite))
        self._needs_translation = not (self._is_tflite or self.runner.reads_circle)

    def _enter(self, name: str | None) -> None:
        signature = None if name is None else self._signatures[name]
        self._signature, self._place = name, subgraph_of(signature)
        self.edge = recorded_edge(entries_of(self._whole, self._all_buffers, RECORD), name)
        self.other_signatures = [other for other in self._signatures if other != name]
        self._model, self._buffers = alone(self._schema, self._whole, self._all_buffers, self._place)
        self._main = self._model.subgraphs[0]
        entries = (*(signature.inputs or ()), *(signature.outputs or ())) if signature else ()
        self._signature_keys = {entry.tensorIndex: text(entry.name) for entry in entries}
        self.inputs = [self._tensor(index) for index in vector(self._main.inputs)]
        self._all_outputs = [self._tensor(index) for index in vector(self._main.outputs)]
        counts = {name for axes in self.edge.counts.values() for name in axes.values()}
        self.outputs = [tensor for tensor in self._all_outputs if tensor.name not in counts]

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
        inputs, caches = decode.inputs[: len(STEP_INPUTS)], decode.inputs[len(STEP_INPUTS) :]
        return decode if caches and [tensor.name for tensor in inputs] == STEP_INPUTS else None

    def with_fixed_draws(self) -> Self:
        other = copy.copy(self)
        other._model, other._buffers = file_with_fixed_draws(self._model, self._buffers, self._schema)
        other._main, other._is_changed = other._model.subgraphs[0], True
        other._kinds = [*self._kinds, "FILL"]
        return other

    def description(self) -> dict[str, Any]:
        """As `inspect` gives it, but without the other signatures."""
        return described(self.path, self._schema, self._model, self._buffers)

    def on(self, runner: Runner) -> Self:
        """The same file on another runtime that reads its format."""
        other = copy.copy(self)
        other.runner = runner
        return other

    @property
    def runtime_title(self) -> str:
        translated = "read back from disk and translated to TFLite" if self._needs_translation else ""
        remarks = ", ".join(filter(None, (translated, self.runner.remark)))
        return f"{self.runner.title} ({remarks})" if remarks else self.runner.title

    def run(self, runs: Runs, exposed: Sequence[Tensor] | None = None) -> Iterator[Array]:
        """For each run in turn, the rows in use of each output. `exposed` tensors become the outputs of a copy."""
        results = self._execute(runs, exposed)
        if exposed is not None or not self.edge.counts:
            yield from results
            return
        names = [tensor.name for tensor in self._all_outputs]
        while arrays := list(islice(results, len(names))):
            by_name = dict(zip(names, arrays, strict=True))
            yield from (self._rows_in_use(tensor, by_name) for tensor in self.outputs)

    def _rows_in_use(self, tensor: Tensor, results: Mapping[str, Array]) -> Array:
        array = results[tensor.name]
        for axis, name in self.edge.counts.get(tensor.name, {}).items():
            count = results[name].item() if name in results and results[name].size == 1 else None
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
        suffix = ".tflite" if self._needs_translation or self._is_tflite else ".circle"
        with tempfile.TemporaryDirectory(prefix="encircle-") as folder:
            path = Path(folder, "model" + suffix)  # onert picks its loader by the suffix
            with writing(path):
                if in_place and not self._needs_translation:
                    path.symlink_to(self.path.absolute())
                else:
                    self._write_copy(path, self._all_outputs if exposed is None else exposed)
            yield from (self.runner if exposed is None else self.runner.for_inner_tensors()).execute(path, runs)

    def _runner_in_place(self) -> Runner | None:
        """What runs this signature without a copy of the file. Only the first subgraph's variables can be reset."""
        if not self._place:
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
        if self.runner.reuses_outputs:
            self._copy_outputs(model, main)
        buffers = self._buffers
        if self._needs_translation:
            model, buffers = spell_out_norms(model, buffers, schema)
            model, schema = translate(model, schema, TFLITE), TFLITE
        with path.open("wb") as file:
            container.write(file, schema, model, buffers)

    def _copy_outputs(self, model: Table, main: Table) -> None:
        """Make each output a copy that no operator reads, so that the runtime cannot reuse its memory."""
        schema, cast = self._schema, len(model.operatorCodes)
        model.operatorCodes = [*model.operatorCodes, *(operator_code(schema, kind, 1) for kind in ("CAST", "RESHAPE"))]
        main.tensors, main.operators = list(main.tensors), list(main.operators)
        for place, index in enumerate(main.outputs):
            main.outputs[place] = len(main.tensors)
            main.tensors.append(main.tensors[index])
            copying = schema.new("Operator", opcodeIndex=cast, inputs=[index], outputs=[main.outputs[place]])
            if self._tensor(index).scale is not None:
                copying.opcodeIndex = cast + 1
                copying.builtinOptionsType = schema.number("BuiltinOptions", "ReshapeOptions")
                copying.builtinOptions = schema.new("ReshapeOptions", newShape=dimensions(main.tensors[index]))
            main.operators.append(copying)

    def probes(self, names: set[str]) -> dict[str, Probe]:
        """For each of `names` that the file computes, the first tensor that holds it."""
        found: dict[str, Probe] = {}
        for operator in self._main.operators or ():
            for tensor in map(self._tensor, vector(operator.outputs)):
                name, _, axes = (tensor.name, "", "") if tensor.name in names else tensor.name.rpartition(ORDER_MARK)
                order = axes.split(",") if axes else []
                if name in names and all(map(str.isdecimal, order)):
                    found.setdefault(name, Probe(name, tuple(map(int, order)), tensor))
        return found

    def computes_quantized(self) -> bool:
        """Whether any operator computes on quantized tensors. To widen weights or look them up is exact."""
        return any(
            self._is_in_blocks(tensor) or (_has_scales(tensor) and self._kinds[operator.opcodeIndex] not in _EXACT)
            for graph in self._model.subgraphs
            for operator in graph.operators or ()
            for index in vector(operator.inputs) + vector(operator.outputs)
            if index >= 0 and (tensor := graph.tensors[index])
        )

    def has_calibrated_tensors(self) -> bool:
        """Whether an operator's result has a fixed scale, and so a limited range."""
        return any(
            _has_scales(graph.tensors[index])
            for graph in self._model.subgraphs
            for operator in graph.operators or ()
            if self._kinds[operator.opcodeIndex] not in _EXACT
            for index in vector(operator.outputs)
        )

    def holds_integer_weights(self) -> bool:
        return any(tensor.buffer and _has_scales(tensor) for tensor in self._all_tensors())

    def holds_4_bit_weights(self) -> bool:
        return any(self._type_of(tensor).endswith(("INT4", "Q4_0")) for tensor in self._all_tensors())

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
        """The real values that an input can take without being clipped, if it is quantized on its way in."""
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
        if _has_scales(table):
            quantization = table.quantization
            trailing = len(shape) - quantization.quantizedDimension - 1
            spread = (-1,) + (1,) * trailing if len(quantization.scale) > 1 else ()
            scale = np.array(quantization.scale, np.float32).reshape(spread)
            zero_point = np.resize(np.array(vector(quantization.zeroPoint), np.float32), scale.shape)
        type_name = self._type_of(table).lower()
        return Tensor(index, text(table.name), self._signature_keys.get(index, ""), type_name, shape, scale, zero_point)


def _has_scales(tensor: Table) -> bool:
    quantization = getattr(tensor, "quantization", None)  # a vendor's schema may lack it
    return bool(quantization and quantization.scale is not None and len(quantization.scale))
