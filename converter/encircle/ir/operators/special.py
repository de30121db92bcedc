"""Declares control flow, sizes at run time, random numbers and custom operators."""

from functools import partial

from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import FLOAT32, INT32
from encircle.ir.graph import Graph, Value
from encircle.ir.operators.table import Axes, Effect, Result, Role, operator


@operator(
    "IF",
    Axes.FIXED,
    Effect.OPAQUE,
    inputs=(Role.OTHER,),
    options="If",
    implied=lambda op: {"then_subgraph_index": op.graphs[0], "else_subgraph_index": op.graphs[1]},
)
@operator(
    "WHILE",
    Axes.FIXED,
    Effect.OPAQUE,
    options="While",
    implied=lambda op: {"cond_subgraph_index": op.graphs[0], "body_subgraph_index": op.graphs[1]},
)
def control_flow(*inputs: Value, graphs: tuple[Graph, Graph], results: list[Result]) -> list[Result]:
    """IF has the graphs (then, else), WHILE (condition, body). Both take their inputs, IF after its condition."""
    return results


@operator("FAIL_IF", Axes.FIXED, Effect.COMPUTES, inputs=(Role.OTHER,), results=(Role.OTHER,))
def fail_if(condition: Value) -> Result:
    """It stops the run if a scalar is true, and is 0 otherwise. `fit` writes it as an error that the target reports."""
    return INT32, ()


@operator("NAME_SHAPE", Axes.FIXED, Effect.COMPUTES)
@operator("NAME_VALUES", Axes.FIXED, Effect.COMPUTES)
def name_sizes(x: Value, *, names: Shape, longest: Dim | None = None, row_size: Dim | None = None) -> list[Result]:
    """It says which symbols stand for the shape, or the int32 elements, of `x`. The last pass reads and removes it.

    `longest` bounds the dynamic dimensions of a loop's state, and `row_size` is how many elements it gains in a step.
    """
    return []


@operator(
    "SHAPE",
    Axes.FIXED,
    Effect.COMPUTES,
    inputs=(Role.OTHER,),
    results=(Role.OTHER,),
    options="Shape",
    implied=lambda op: {"out_type": op.output.dtype},
)
def shape_of(x: Value) -> Result:
    """Only the last pass emits it. Until then `Builder.sizes(x.shape)` is the shape."""
    return INT32, (x.rank,)


_drawn = partial(operator, effect=Effect.COMPUTES, random=True, options="Random")


@_drawn("RANDOM_UNIFORM", Axes.GENERATED, operands=("shape",))
@_drawn("RANDOM_STANDARD_NORMAL", Axes.GENERATED, operands=("shape",))
def random(*, shape: Shape, seed: int, seed2: int) -> Result:
    return FLOAT32, shape


@_drawn("MULTINOMIAL", Axes.FIXED, results=(Role.OTHER,), operands=(0, "count"))
def multinomial(logits: Value, *, count: Dim, seed: int, seed2: int) -> Result:
    return INT32, (logits.shape[0], count)


@operator("CUSTOM", Axes.FIXED, Effect.OPAQUE, random=True)
def custom(*inputs: Value, name: str, payload: bytes, results: tuple[Result, ...]) -> list[Result]:
    """The app registers this kernel under `name`. It reads its attributes from `payload`, and may keep state."""
    return list(results)
