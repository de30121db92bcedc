"""Spellings that LiteRT runs faster give the same values."""

import itertools
from collections import Counter

import numpy as np
import pytest

import encircle
from encircle.backends.flatbuffer.describe import describe
from encircle.runtimes.litert import LiteRT
from encircle.runtimes.litert_profiler import Profiles
from encircle.runtimes.timing import Job
from helpers.checks import Fed, check, feeds_for, floats, parse, single
from helpers.quantized import float_operators, least_sqnr, run_on_floats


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


def upsampler(channels, kernel, strides, pads, batch=1):
    x = floats(batch, 6, 40, 36)
    weights, bias = floats(6, channels, *kernel) / 4, floats(channels)
    return single("ConvTranspose", x, weights, bias, strides=strides, pads=pads)


UPSAMPLERS = [
    (1, (2, 2), (2, 2), (0, 0, 0, 0)),
    (3, (4, 4), (2, 2), (1, 1, 1, 1), 2),
    (2, (3, 3), (2, 2), (0, 0, 1, 1)),
    (2, (1, 7), (1, 4), (0, 0, 0, 0)),
    (1, (2, 5), (3, 2), (0, 2, 0, 1)),
]


@pytest.mark.parametrize("case", UPSAMPLERS)
def test_upsampling_to_few_channels_is_a_convolution(case):
    assert "TRANSPOSE_CONV" not in check(*upsampler(*case))


def test_upsampling_to_many_channels_stays():
    assert "TRANSPOSE_CONV" in check(*upsampler(8, (2, 2), (2, 2), (0, 0, 0, 0)))


def int8_files(model, feeds, folder, setting):
    """The default file in int8, and one for a target with this setting."""
    (target := folder / "plain.toml").write_text(f"extends = 'litert'\n{setting}")
    return [
        encircle.convert(model, folder / f"{at}.tflite", target=each, quantize="int8", calibration=[feeds]).output
        for at, each in enumerate(("litert", target))
    ]


def levels_apart(paths, feeds):
    """The largest difference of two files, in steps of their int8 result, with XNNPACK and without."""
    [plain] = run_on_floats(paths[1], feeds, xnnpack=False)
    step = np.diff(np.unique(plain)).min()
    return max(round(abs(run_on_floats(paths[0], feeds, each)[0] - plain).max() / step) for each in (True, False))


@pytest.mark.parametrize("case", UPSAMPLERS[:3])
def test_int8_upsampling_to_few_channels_is_a_convolution(case, tmp_path):
    model, feeds = upsampler(*case)
    paths = int8_files(model, feeds, tmp_path, "workarounds.xnnpack_narrow_upsampling = false")
    assert ["TRANSPOSE_CONV" in describe(path)["operators"] for path in paths] == [False, True]
    assert not float_operators(paths[0]) and levels_apart(paths, feeds) <= 1


@pytest.mark.parametrize(("low", "high"), [(-8, 8), (-3, 2), (-0.2, 0.2), (0, 200)])
def test_int8_hard_swish_has_a_gate(low, high, tmp_path):
    model, feeds = single("HardSwish", floats(1, 5000, low=low, high=high))
    paths = int8_files(model, feeds, tmp_path, "workarounds.xnnpack_int8_hard_swish = false")
    assert ["HARD_SWISH" in describe(path)["operators"] for path in paths] == [False, True]
    assert not float_operators(paths[0])
    assert least_sqnr(paths[0], model, feeds) > least_sqnr(paths[1], model, feeds) - 1


def test_int8_hard_swish_stays_where_a_gate_would_be_coarser(tmp_path):
    model, feeds = single("HardSwish", floats(1, 5000, low=-3, high=0))
    path = encircle.convert(model, tmp_path / "a.tflite", quantize="int8", calibration=[feeds]).output
    assert "HARD_SWISH" in describe(path)["operators"]


def left_by_xnnpack(path, feeds):
    job = Job(LiteRT(xnnpack=True), str(path), list(feeds.values()), 1)
    return {event.name for event in Profiles([job], 1, 0).results()[0] if event.operator is not None}


@pytest.mark.parametrize("perm", [[0, 2, 3, 1], [0, 2, 1, 3]], ids=["keys", "values"])
@pytest.mark.parametrize(("batch", "length"), [(1, 16), (2, 16), (2, "T")])
def test_xnnpack_takes_the_int8_products_of_attention(perm, batch, length, tmp_path):
    model = parse(
        f"""(float[2,2,16,{length if perm[-1] == 3 else 16}] q, float[{batch},{length},32] x) => (y) {{
            k = MatMul(x, w) moved = Add(k, bias) heads = Reshape(moved, shape)
            turned = Transpose<perm={perm}>(heads) y = MatMul(q, turned)
        }}""",
        w=floats(32, 32) / 6,
        bias=np.full(32, 0.5, np.float32),
        shape=[batch, -1, 2, 16],
    )
    feeds = feeds_for(model, T=16)
    paths = int8_files(model, feeds, tmp_path, "mixed.slow_in_int8 = []")
    assert ["BATCH_MATMUL" in left_by_xnnpack(path, feeds) for path in paths] == [False, True]
    assert least_sqnr(paths[0], model, feeds) > least_sqnr(paths[1], model, feeds) - 1
