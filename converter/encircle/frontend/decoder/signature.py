"""Lowers one step of a decoder to a graph of static shapes, with the inputs and outputs that LiteRT-LM expects."""

from typing import NamedTuple

import numpy as np
from onnx import ValueInfoProto

from encircle.analysis.masks import INFINITE
from encircle.errors import UnsupportedError
from encircle.frontend.decoder.fixed_cache import FixedCache
from encircle.frontend.decoder.input_roles import Cache, InputRoles
from encircle.frontend.decoder.positions import Evaluator
from encircle.frontend.decoder.text_inputs import TextInputs
from encircle.frontend.lowering.lower import lower
from encircle.frontend.lowering.tensors import declared_type, working_type
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.ir import FLOAT16, FLOAT32, INT32, Array, Builder, Graph, Value, dims, is_float
from encircle.ir.operators.table import replaced
from encircle.passes.common_subexpressions import merge_duplicates

_PREFILL_LENGTHS = (16, 64)
"""LiteRT-LM pads the end of a prompt to one of these lengths. The padding takes time and must fit the cache."""


class Step(NamedTuple):
    """Holds the graph of one signature. `presents` maps each past input of the source to its present output."""

    graph: Graph
    presents: dict[str, str]


def step_lengths(context: int) -> dict[str, int]:
    """Return the number of tokens that each signature reads, by its name."""
    lengths = [length for length in _PREFILL_LENGTHS if length < context] or [context // 2]
    return {"decode": 1} | {f"prefill_{length}": length for length in lengths}


def lower_step(model: Model, ports: InputRoles, count: int, context: int, *, with_logits: bool) -> Step:
    past = dims.symbol("past", high=context - count)

    def enter(b: Builder, declared: ValueInfoProto) -> Value:
        return _source_input(b, declared, ports, past, count)

    source = lower(model, enter=enter)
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
    fixed = FixedCache(Builder(graph), Evaluator(source, past, count, context), positions, mask, buffers)
    fixed.copy(source, {inputs[ports.tokens]: tokens})

    named = zip(source.output_names, source.outputs, strict=True)
    results = {name: fixed.copy_of(_uncast(value)) for name, value in named}
    presents = {cache.past: _present(cache, fixed.written.get(old), results) for cache, old in pasts.items()}
    outputs = {cache.name: results[presents[cache.past]] for cache in ports.caches}
    logits = _logits({name: value for name, value in results.items() if name not in presents.values()})
    if with_logits:
        outputs = {"logits": fixed.b.reshape(logits, (1, logits.size // logits.shape[-1], logits.shape[-1]))} | outputs
    graph.sink.set_inputs(list(outputs.values()))
    graph.output_names = list(outputs)
    graph.prune()
    return Step(graph, presents)


def lower_text_reader(model: Model, ports: InputRoles, length: int) -> TextInputs:
    """Lower a step that reads a whole text and gives all its logits. It has the weights of the signatures."""
    graph = lower_step(model, ports, length, length + 1, with_logits=True).graph
    positions = np.arange(length, dtype=INT32)
    caches = [np.zeros(cache.shape_at(length + 1), FLOAT32) for cache in ports.caches]
    arrays = [np.zeros((1, length), INT32), positions, causal_mask(positions, length + 1), *caches]
    vocabulary = graph.outputs[0].shape[-1]
    assert isinstance(vocabulary, int)
    return TextInputs(graph, arrays, 0, 0, vocabulary)


def causal_mask(positions: Array, context: int) -> Array:
    """Return the input `mask` for tokens at these positions."""
    return np.where(np.arange(context) > positions[:, None], -INFINITE, 0).astype(FLOAT32)[None, None]


def _source_input(b: Builder, declared: ValueInfoProto, ports: InputRoles, past: dims.Expr, count: int) -> Value:
    """Return the value for a source input. Only tokens and caches stay inputs: masks are ones, positions count on."""
    name, dtype = declared.name, working_type(declared_type(declared.type.tensor_type.elem_type))
    if name == ports.tokens:
        value = b.cast(_named(b.graph.add_input(INT32, (1, count)), name), dtype)
    elif name in ports.masks:
        value = b.full((1, past + count), 1, dtype)
    elif name in ports.positions:
        value = b.with_rank(b.cast(b.add(b.arange(count), past), dtype), ports.positions[name])
    else:
        [cache] = [each for each in ports.caches if each.past == name]
        return _named(b.graph.add_input(FLOAT32, replaced(cache.shape, cache.axis, past)), name)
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


def _uncast(value: Value) -> Value:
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
