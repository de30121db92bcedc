"""RNN, GRU and LSTM, as loops and unrolled."""

import numpy as np
import pytest

import encircle
from helpers.checks import Fed, assert_same, check, floats, refusal, run_onert, run_onnx, single

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN = 4


def layer(kind, steps=5, batch=3, given="", dynamic_axes=(), opset=21, outputs=None, **attributes):
    """`given` names the optional inputs: Bias, Lengths, initial States, Peepholes."""
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    width, states = GATES[kind] * HIDDEN, 2 if kind == "LSTM" else 1
    per_batch = (1,) if 1 in dynamic_axes else ()
    lengths = Fed(np.array([steps, 0, min(steps, 2)][:batch], np.int32), (0,) if per_batch else ())
    optional = [
        floats(count, 2 * width) if "B" in given else None,
        lengths if "L" in given else None,
        *(Fed(floats(count, batch, HIDDEN, seed=n), per_batch) if "S" in given else None for n in range(states)),
        *([floats(count, 3 * HIDDEN)] if "P" in given and kind == "LSTM" else []),
    ]
    required = Fed(floats(steps, batch, 2), dynamic_axes), floats(count, width, 2), floats(count, width, HIDDEN) / 2
    return single(
        kind, *required, *optional, opset=opset, outputs=outputs or 1 + states, hidden_size=HIDDEN, **attributes
    )


ATTRIBUTES = [
    {},
    {"given": "BS", "direction": "reverse", "opset": 7},
    {"given": "BLSP", "direction": "bidirectional"},
    {"given": "B", "clip": 0.5, "outputs": 1},
]


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("attributes", ATTRIBUTES)
@pytest.mark.parametrize("kind", GATES)
def test_layer(kind, attributes, unroll):
    operators = check(*layer(kind, **attributes), unroll=unroll)
    assert bool(operators["WHILE"]) != unroll


@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
@pytest.mark.parametrize("attributes", ATTRIBUTES[:3])
@pytest.mark.parametrize("kind", GATES)
def test_any_length_and_batch(kind, attributes, suffix):
    model, _ = layer(kind, dynamic_axes=(0, 1), **attributes)
    sizes = [(5, 3), (1, 1), (9, 2), (2, 3)]
    check(model, *(layer(kind, *size, **attributes)[1] for size in sizes), suffix=suffix)


@pytest.mark.parametrize("kind", GATES)
def test_on_onert(kind, tmp_path):
    model, feeds = layer(kind, given="BS", direction="bidirectional")
    encircle.convert(model, tmp_path / "model.circle", target="onert")
    assert_same(run_onert(tmp_path / "model.circle", list(feeds.values())), run_onnx(model, feeds))


def test_one_kind_is_unrolled():
    assert "WHILE" not in check(*layer("GRU"), unroll_gru=True)
    assert "WHILE" in check(*layer("GRU"), unroll_lstm=True)


def test_unread_rows_are_not_kept():
    model, feeds = layer("LSTM")
    del model.graph.output[0]
    assert "DYNAMIC_UPDATE_SLICE" not in check(model, feeds)


def test_file_does_not_grow_with_the_length(tmp_path):
    model, feeds = layer("LSTM", steps=2000)
    check(model, feeds, tolerance=1e-4)
    encircle.convert(model, tmp_path / "model.tflite")
    assert (tmp_path / "model.tflite").stat().st_size < 10_000


def test_unrolling_needs_the_length():
    assert "--input-shape" in refusal(layer("LSTM", dynamic_axes=(0,))[0], unroll=True)
    assert "limit" in refusal(layer("LSTM", steps=10_001)[0], unroll=True)


def test_state_of_another_batch_is_refused():
    model, _ = layer("GRU", given="S")
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_value = 1
    assert "initial_h" in refusal(model)
