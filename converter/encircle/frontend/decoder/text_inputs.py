"""Finds how a graph reads a whole text in one run, so that a decoder can be measured without the user's data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from encircle.analysis.reach import downstream, users_of
from encircle.frontend.decoder.input_roles import is_index, token_candidates
from encircle.ir import Array, Graph, Value, is_float

_MIXING = ("BATCH_MATMUL", "WHILE", "CONV_2D", "DEPTHWISE_CONV_2D", "CONCATENATION", "PACK")
"""A decoder needs one of these to let a token see the others."""


class TextInputs(NamedTuple):
    """Says how to run `graph` on a text that has no past."""

    graph: Graph
    arrays: Sequence[Array]
    """There is one array for each input. That of the tokens gives only their shape and type."""
    tokens: int
    """This is the index of the input that takes the tokens."""
    logits: int
    """This is the index of the output that has a row of logits for each token."""
    vocabulary: int

    def with_tokens(self, text: Array) -> list[Array]:
        return [text if index == self.tokens else array for index, array in enumerate(self.arrays)]


def find_text_inputs(graph: Graph, length: int) -> TextInputs | None:
    """Return the inputs of a graph that looks tokens up in a table, and gives a logit for each row of that table.

    The text has `length` tokens unless the graph fixes that. Return None if another input is not positions, a mask or a
    cache that can be empty. Only a run can show whether the logits predict the next token.
    """
    candidates, vocabulary = token_candidates(graph, [x for x in graph.inputs if x.rank == 2 and is_index(x)])
    logits = [y for y in graph.outputs if is_float(y.dtype) and y.rank in (2, 3) and y.shape[-1] == vocabulary]
    if len(candidates) != 1 or len(logits) != 1:
        return None
    if not any(op.kind in _MIXING for op in graph.ops):
        return None
    [tokens] = candidates
    batch, length = _fixed(tokens, (1, length))
    arrays = [_without_past(x, batch, length) for x in graph.inputs]
    known = [array for array in arrays if array is not None]
    if len(known) < len(arrays):
        return None
    return TextInputs(graph, known, graph.inputs.index(tokens), graph.outputs.index(logits[0]), vocabulary)


def _without_past(x: Value, batch: int, length: int) -> Array | None:
    """Return an empty cache, positions from 0 or a mask of ones, whichever the input `x` stands for."""
    if x.rank == 4 and _is_cache(x):
        shape = _fixed(x, (batch, 0, 0, 0))
        return np.zeros(shape, x.dtype) if shape.count(0) == 1 else None
    shape = (batch, length)[-x.rank :]
    if x.rank not in (1, 2) or _fixed(x, shape) != shape:
        return None
    if is_index(x):
        return np.broadcast_to(np.arange(length), shape).astype(x.dtype)
    return np.ones(shape, x.dtype) if x.rank == 2 else None


def _is_cache(x: Value) -> bool:
    moved = downstream([x], lambda op: op.kind in ("CAST", "TRANSPOSE", "RESHAPE"))
    return is_float(x.dtype) and any(op.kind == "CONCATENATION" for op in users_of(moved))


def _fixed(x: Value, defaults: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else default for size, default in zip(x.shape, defaults, strict=True))
