"""The builder carries quantization parameters and tags, and emits at the insertion point."""

from encircle.ir import FLOAT32, INT8, Builder, Graph, Quantization
from encircle.ir.copying import GraphCopy

FINE, COARSE = Quantization((0.1,), (3,)), Quantization((2.0,), (0,))


def inputs_with(*quantizations):
    b = Builder(Graph())
    for quantization in quantizations:
        b.graph.add_input(INT8 if quantization else FLOAT32, (2, 3)).quantization = quantization
    return b, *b.graph.inputs


def test_moves_carry_per_tensor_parameters():
    b, x, other, per_axis = inputs_with(FINE, COARSE, Quantization((1.0, 2.0), (0, 0), axis=0))
    moved = [b.reshape(x, [6]), b.gather(x, [1, 0], 0), b.concat([x, x], 0), *b.split(x, 0, [1, 1])]
    assert {value.quantization for value in moved} == {FINE}
    unknown = [b.add(x, x), b.concat([x, other], 0), b.transpose(per_axis, (1, 0))]
    assert {value.quantization for value in unknown} == {None}


def test_redo_keeps_the_parameters_of_an_integer_kernel():
    b, x, real = inputs_with(FINE, None)
    total = b.add(x, x)
    total.quantization = COARSE
    assert b.redo(total.producer, x, total)[0].quantization == COARSE
    assert b.redo(total.producer, real, real)[0].quantization is None


def test_tags_survive_redo_and_copying():
    b, x = inputs_with(None)
    op = b.tagged(b.binary("FLOOR_MOD", x, 2), "wraps_indices").producer
    assert b.redo(op, x, x)[0].producer.tags == GraphCopy(b.graph)(op).tags == ("wraps_indices",)


def test_a_fused_activation_hides_a_producer_on_request():
    b, x = inputs_with(None)
    y = b.binary("ADD", x, 1, activation="RELU")
    assert y.made_by("ADD").activation == "RELU" and y.made_by("ADD", unfused=True) is None


def test_operators_go_in_at_the_insertion_point():
    b, x = inputs_with(None)
    b.emit("ABS", x), b.emit("NEG", x)
    for op in b.graph.sweep():
        b.emit("SIN", op.output)
        with b.graph.inserting(before=op):
            b.emit("COS", x)
    with b.graph.inserting():
        b.emit("EXP", x)
    assert [op.kind for op in b.graph.ops] == ["EXP", "COS", "ABS", "SIN", "COS", "NEG", "SIN"]
