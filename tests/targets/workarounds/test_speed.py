"""Spellings that LiteRT runs faster give the same values."""

import itertools
from collections import Counter

import numpy as np
import pytest

import encircle
from helpers.checks import Fed, check, floats, parse, single


@pytest.mark.parametrize("target", ["litert", "tflite-2.14"])
@pytest.mark.parametrize(
    ("slow", "op_type", "arguments", "attributes"),
    [
        ("BROADCAST_TO", "Expand", [floats(1, 40, 1), [3, 8, 40, 9]], {}),
        ("BROADCAST_TO", "Expand", [floats(70, 1) > 0, [70, 70]], {}),
        ("MIRROR_PAD", "Pad", [floats(1, 3, 40, 40), [0, 0, 3, 1, 0, 0, 2, 39]], {"mode": "reflect"}),
        ("MIRROR_PAD", "Pad", [floats(2, 3000), [0, 0, 0, 7]], {"mode": "reflect"}),
    ],
)
def test_large_tensors_avoid_slow_kernels(target, slow, op_type, arguments, attributes):
    assert slow not in check(*single(op_type, *arguments, **attributes), target=target)


def test_long_sound_is_mirrored_without_an_index_for_each_sample(tmp_path):
    model, feeds = single("Pad", floats(1, 50_000), [0, 200, 0, 100], mode="reflect")
    assert check(model, feeds) == {"GATHER": 2, "CONCATENATION": 1}
    assert encircle.convert(model, tmp_path / "model.tflite").output.stat().st_size < 5_000


@pytest.mark.parametrize("x", [floats(1, 3, 8), Fed(floats(1, 3, 4000), dynamic_axes=(2,))], ids=["small", "open"])
def test_other_tensors_keep_the_one_operator(x):
    assert check(*single("Pad", x, [0, 0, 2, 0, 0, 2], mode="reflect"))["MIRROR_PAD"] == 1


def test_slow_kernel_stays_where_the_target_has_no_other(tmp_path):
    (target := tmp_path / "mine.toml").write_text(
        "extends = 'litert'\n[operators]\nGATHER = false\nCONCATENATION = false"
    )
    model, feeds = single("Pad", floats(1, 30, 400), [0, 0, 2, 0, 0, 2], mode="reflect")
    assert check(model, feeds, target=target) == {"MIRROR_PAD": 1}


def joined_phases(phases, axis, strides=(2, 2), shape="2,6,12,3"):
    """Each phase is sliced along one axis and then the other, as PyTorch exports it."""
    nodes = [
        f"r{at} = Slice(x, n{row}, end, n1, n{strides[0]}) p{at} = Slice(r{at}, n{column}, end, n2, n{strides[1]})"
        for at, (row, column) in enumerate(phases)
    ]
    parts = ", ".join(f"p{at}" for at in range(len(phases)))
    text = f"(float[{shape}] x) => (y) {{ {' '.join(nodes)} y = Concat<axis={axis}>({parts}) }}"
    return parse(text, end=[99], **{f"n{number}": np.array([number]) for number in range(4)})


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("strides", [(2, 2), (2, 3), (1, 3)])
@pytest.mark.parametrize("rows_first", [False, True])
def test_all_phases_joined_are_one_transpose(axis, strides, rows_first):
    phases = sorted(itertools.product(*map(range, strides)), key=None if rows_first else lambda phase: phase[::-1])
    assert check(joined_phases(phases, axis, strides)) <= Counter(RESHAPE=2, TRANSPOSE=1)


@pytest.mark.parametrize(
    ("phases", "shape"),
    [
        ([(0, 0), (1, 1), (0, 1), (1, 0)], "2,6,12,3"),
        ([(0, 0), (0, 1), (1, 0)], "2,6,12,3"),
        ([(0, 0), (0, 1), (1, 0), (1, 1)], "2,6,12,C"),
    ],
    ids=["shuffled", "incomplete", "open"],
)
def test_other_phases_stay_slices(phases, shape):
    assert "TRANSPOSE" not in check(joined_phases(phases, 3, shape=shape), {"x": floats(2, 6, 12, 3)})


@pytest.mark.parametrize("perm", [[0, 1, 2], [0, 2, 1]])
@pytest.mark.parametrize(("rows", "kind"), [(1, "SUM"), (2, "BATCH_MATMUL")])
def test_a_large_matrix_is_not_packed_for_one_row(rows, kind, perm):
    inputs = f"(float[4,{rows},128] x, float[4,128,128] m)"
    model = parse(f"{inputs} => (y) {{ t = Transpose <perm = {perm}> (m)  y = MatMul(x, t) }}")
    assert kind in check(model, {"x": floats(4, rows, 128), "m": floats(4, 128, 128)})
