"""Lowers one step of a decoder to a graph of static shapes, with the inputs and outputs that LiteRT-LM expects."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import ValueInfoProto

from encircle.analysis.masks import INFINITE
from encircle.errors import UnsupportedError
from encircle.frontend.decoder.fixed_cache import FixedCache
from encircle.frontend.decoder.input_roles import Cache, InputRoles
from encircle.frontend.decoder.positions import Evaluator
from encircle.frontend.decoder.states import next_states
from encircle.frontend.decoder.text_inputs import TextInputs
from encircle.frontend.lowering.lower import lower
from encircle.frontend.lowering.tensors import declared_type, working_type
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.ir import FLOAT16, FLOAT32, INT32, INT64, Array, Builder, DType, Graph, Origin, Value, dims, is_float
from encircle.ir.dims import Shape
from encircle.ir.operators.table import replaced
from encircle.passes.common_subexpressions import merge_duplicates

_PREFILL_LENGTHS = (16, 64)
"""LiteRT-LM pads the end of a prompt to one of these lengths. The padding takes time and must fit the cache."""
UNROLLED = frozenset(("RNN", "LSTM", "GRU", "Loop", "Scan"))
"""A step reads a small and known number of tokens, so its loops are unrolled, which all consumers take."""


class Crossing(NamedTuple):
    """Describes an input that the encoder fills once for a whole text, under its name in the converted file."""

    name: str
    shape: Shape
    is_transposed: bool
    """The file has its last two axes swapped. Keys are kept so, since each step would have to transpose them."""

    def swapped(self, b: Builder, value: Value) -> Value:
        """Return the file's form of the source's tensor, or the source's form of the file's."""
        return b.move_axis(value, -1, -2) if self.is_transposed else value


class Step(NamedTuple):
    """Holds the graph of one signature. `presents` maps each past input of the source to its present output."""

    graph: Graph
    presents: dict[str, str]
    reach: int
    """Attention treats tokens up to this far back differently by their distance, as a sliding window does."""


def step_lengths(context: int) -> dict[str, int]:
    """Return the number of tokens that each signature reads, by its name."""
    lengths = [length for length in _PREFILL_LENGTHS if length < context] or [context // 2]
    return {"decode": 1} | {f"prefill_{length}": length for length in lengths}


def lower_step(
    model: Model,
    ports: InputRoles,
    count: int,
    context: int,
    *,
    with_logits: bool,
    crossing: Mapping[str, Crossing] | None = None,
) -> Step:
    past, crossing = dims.symbol("past", high=context - count), crossing or {}

    def enter(b: Builder, declared: ValueInfoProto) -> Value:
        if declared.name in crossing:
            return add_source_input(b, declared, crossing[declared.name].shape)
        return _source_input(b, declared, ports, past, count)

    source = lower(model, UNROLLED, enter=enter)
    _read_pasts_unrounded(source)
    merge_duplicates(source)  # A mask is then proven once, not for each layer.
    graph = Graph(source.notes, source.allowance)
    tokens, positions, mask = (
        _named(graph.add_input(dtype, shape), name)
        for name, dtype, shape in (
            ("tokens", INT32, (1, count)),
            ("input_pos", INT32, (count,)),
            ("mask", FLOAT32, (1, 1, count, context)),
        )
    )
    inputs = {value.name: value for value in source.inputs}
    pasts = {cache: inputs[cache.past] for cache in ports.caches}
    buffers = {old: _named(graph.add_input(FLOAT32, each.shape_at(context)), each.name) for each, old in pasts.items()}
    states = {each.past: _named(graph.add_input(FLOAT32, each.shape), each.name) for each in ports.states}
    same = {inputs[name]: value for name, value in states.items()}
    same |= {inputs[name]: _crossing_input(graph, each, inputs[name].dtype) for name, each in crossing.items()}
    fixed = FixedCache(Builder(graph), Evaluator(source, past, count, context), positions, mask, buffers)
    fixed.copy(source, {inputs[ports.tokens]: tokens} | same)

    named = zip(source.output_names, source.outputs, strict=True)
    results = {name: fixed.copy_of(uncast(value)) for name, value in named}
    presents = {cache.past: _present(cache, fixed.written.get(old), results) for cache, old in pasts.items()}
    others = {name: value for name, value in results.items() if name not in presents.values()}
    presents |= next_states(states, others)
    outputs = {each.name: results[presents[each.past]] for each in ports.carried}
    logits = _logits({name: value for name, value in results.items() if name not in presents.values()})
    if with_logits:
        outputs = {"logits": fixed.b.reshape(logits, (1, logits.size // logits.shape[-1], logits.shape[-1]))} | outputs
    set_outputs(graph, outputs)
    optional = {each.name for each in crossing.values()} | (set() if ports.knows_positions else {"input_pos", "mask"})
    graph.inputs = [value for value in graph.inputs if value.users or value.name not in optional]
    return Step(graph, presents, max((bias.reach for bias in fixed.biases.values()), default=0))


def _crossing_input(graph: Graph, crossing: Crossing, dtype: DType) -> Value:
    shape = (*crossing.shape[:-2], *crossing.shape[:-3:-1]) if crossing.is_transposed else crossing.shape
    value = _named(graph.add_input(dtype, shape), crossing.name)
    return crossing.swapped(Builder(graph, Origin("", "", crossing.name)), value)


def set_outputs(graph: Graph, outputs: Mapping[str, Value]) -> None:
    graph.sink.set_inputs(list(outputs.values()))
    graph.output_names = list(outputs)
    graph.prune()


def lower_text_reader(model: Model, ports: InputRoles, length: int) -> TextInputs:
    """Lower a step that reads a whole text and gives all its logits. It has the weights of the signatures."""
    graph = lower_step(model, ports, length, length + 1, with_logits=True).graph
    arrays = step_inputs(np.zeros((1, length), INT32), range(length), length + 1)
    arrays |= {each.name: np.zeros(each.shape_at(length + 1), FLOAT32) for each in ports.carried}
    vocabulary = graph.outputs[0].shape[-1]
    assert isinstance(vocabulary, int)
    return TextInputs(graph, [arrays[value.name or ""] for value in graph.inputs], 0, 0, vocabulary)


def step_inputs(text: Array, positions: range, context: int) -> dict[str, Array]:
    """Return the inputs that let a step read the tokens of `text` at these positions."""
    places = np.array(positions, INT32)
    mask = np.where(np.arange(context) > places[:, None], -INFINITE, 0).astype(FLOAT32)[None, None]
    return {"tokens": text[:, places], "input_pos": places, "mask": mask}


def add_source_input(b: Builder, declared: ValueInfoProto, shape: Shape) -> Value:
    """Add an input of int32 or float32, which every consumer takes, and return it in the source's type."""
    dtype = working_type(declared_type(declared.type.tensor_type.elem_type))
    return b.cast(_named(b.graph.add_input(INT32 if dtype == INT64 else dtype, shape), declared.name), dtype)


def _source_input(b: Builder, declared: ValueInfoProto, ports: InputRoles, past: dims.Expr, count: int) -> Value:
    """Return the value for a source input. Masks become ones and positions count on, so they are inputs no longer."""
    name, dtype = declared.name, working_type(declared_type(declared.type.tensor_type.elem_type))
    if name == ports.tokens:
        value = b.cast(_named(b.graph.add_input(INT32, (1, count)), name), dtype)
    elif name in ports.masks:
        value = b.full((1, past + count if ports.masks_span_past else count), 1, dtype)
    elif name in ports.positions:
        value = b.with_rank(b.cast(b.add(b.arange(count), past), dtype), ports.positions[name])
    else:
        [carried] = [each for each in ports.carried if each.past == name]
        shape = replaced(carried.shape, carried.axis, past) if isinstance(carried, Cache) else carried.shape
        return add_source_input(b, declared, shape)
    for stated, size in zip(dims_of(declared.type) or (), value.shape, strict=False):
        if isinstance(stated, int) and stated != size:
            raise UnsupportedError(f"--context needs a batch of 1 and a dynamic length, but '{name}' has size {stated}")
    return value


def _named(value: Value, name: str) -> Value:
    value.name = name
    return value


def _read_pasts_unrounded(source: Graph) -> None:
    """Drop the casts of each past to float16 and back, since the fixed cache keeps float32."""
    for past in source.inputs:
        halves = [op.output for op in past.users if op.kind == "CAST" and op.output.dtype == FLOAT16]
        for op in [op for half in halves for op in half.users if op.kind == "CAST"]:
            if op.output.dtype == past.dtype == FLOAT32:
                op.output.replace_with(past)
    source.prune()


def uncast(value: Value) -> Value:
    """Return the float32 tensor behind an output that a float16 model casts down."""
    cast = value.made_by("CAST")
    return cast.inputs[0] if cast and is_float(value.dtype) and cast.inputs[0].dtype == FLOAT32 else value


def _present(cache: Cache, written: Value | None, results: dict[str, Value]) -> str:
    for name, value in results.items():
        if value is written:
            return name
    raise UnsupportedError(f"--context: no output gives the whole of '{cache.past}' back with the new tokens")


def _logits(others: dict[str, Value]) -> Value:
    match list(others.values()):
        case [logits] if logits.dtype == FLOAT32 and logits.rank in (2, 3):
            return logits
    found = ", ".join(f"'{name}'" for name in list(others)[:4]) or "none"
    raise UnsupportedError(f"--context needs the logits as the one output beside the cache, not {found}")
