"""--max-length: a length that only the data bounds, as the frames of a speech synthesizer."""

import numpy as np
import pytest

import encircle
from helpers.checks import floats, parse, refusal, run_litert, run_onnx
from helpers.padded import check_padded, is_static

CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "v0": [0],
    "v2": [2],
    "half": np.float32(0.5),
    "nothing": np.float32(0),
    "w": floats(3, 3, 5),
    "even": floats(3, 3, 4),
    "bias": floats(3),
    "scales": np.float32([1, 1, 2]),
    "margins": [0, 0, 2, 0, 0, 1],
    "true": np.array(True),
    "limit": np.float32(40),
}
FRAMES = """
    total = ReduceSum<keepdims=0>(durations)
    positions = Range(zero, total, one)
    columns = Mod(positions, seven)
    frames = Gather<axis=2>(x, columns)
"""
FEEDS = [{"x": floats(1, 3, 7), "durations": np.int64([2, extra])} for extra in (3, 4, 9, 10)]
TOO_LONG = {"x": floats(1, 3, 7), "durations": np.int64([2, 11])}


def synthesizer(body):
    return parse(f"(float[1,3,7] x, int64[2] durations) => (y) {{ {FRAMES} {body} }}", seven=7, **CONSTANTS)


LAYERS = {
    "two convolutions": "a = Conv<pads=[2,2]>(frames, w, bias) y = Conv<pads=[4,4], dilations=[2]>(a, w, bias)",
    "causal": "a = Exp(frames) y = Conv<pads=[4,0]>(a, w, bias)",
    "no padding": "y = Conv(frames, w, bias)",
    "stride": "y = Conv<pads=[2,2], strides=[2]>(frames, w, bias)",
    "stride and SAME": 'y = Conv<auto_pad="SAME_UPPER", strides=[3]>(frames, w, bias)',
    "upsampling": "a = ConvTranspose<pads=[1,1], strides=[2]>(frames, even, bias) y = Conv<pads=[2,2]>(a, w)",
    "upsampling uncut": "y = ConvTranspose<strides=[3]>(frames, w, bias)",
    "maximum": "y = MaxPool<kernel_shape=[3], pads=[1,1]>(frames)",
    "average": "y = AveragePool<kernel_shape=[3], pads=[1,1]>(frames)",
    "average and SAME": 'y = AveragePool<kernel_shape=[4], strides=[2], auto_pad="SAME_UPPER">(frames)',
    "nearest": "y = Resize(frames, , scales)",
    "linear": 'y = Resize<mode="linear">(frames, , scales)',
    "reflection": 'y = Pad<mode="reflect">(frames, margins)',
    "instance norm": "y = InstanceNormalization(frames, bias, bias)",
    "attention": "t = Transpose<perm=[0,2,1]>(frames) s = MatMul(t, frames) p = Softmax(s) y = MatMul(p, t)",
    "silent noise": "noise = RandomNormalLike(frames) none = Mul(noise, nothing) y = Add(frames, none)",
}


@pytest.mark.parametrize("body", LAYERS.values(), ids=LAYERS)
def test_padded_frames_do_not_change_the_real_ones(body, tmp_path):
    assert is_static(check_padded(synthesizer(body), FEEDS, tmp_path / "m.tflite", max_length=12))


@pytest.mark.parametrize("steps", ["Range(one, total, two)", "Range(nothing, real, half)"])
def test_a_range_with_other_steps(steps, tmp_path):
    model = synthesizer(f"real = Cast<to=1>(total) y = {steps}")
    assert is_static(check_padded(model, FEEDS, tmp_path / "m.tflite", max_length=24))


def test_the_count_tells_that_the_bound_was_too_small(tmp_path):
    model, path = synthesizer(LAYERS["upsampling"]), tmp_path / "m.tflite"
    report = encircle.convert(model, path, pad_outputs=True, max_length=12)
    assert "if 'y_count' is above 24, --max-length was too small" in report.summary()
    audio, count = run_litert(path, TOO_LONG)
    assert (audio.shape[-1], count[0]) == (24, 26)
    with pytest.raises(encircle.ConversionError, match=r"has room for 24.*--max-length"):
        encircle.verify(model, path, data=[TOO_LONG])


def test_calibration_data_beyond_the_bound_is_refused():
    options = {"pad_outputs": True, "max_length": 12, "quantize": "int8", "calibration": [TOO_LONG]}
    assert "raise --max-length" in refusal(synthesizer(LAYERS["stride"]), **options)


def test_a_run_fails_where_no_count_can_tell(tmp_path):
    model, path = synthesizer("y = ReduceSum(frames, v2)"), tmp_path / "m.tflite"
    check_padded(model, FEEDS, path, max_length=12)
    with pytest.raises(RuntimeError):
        run_litert(path, TOO_LONG)


def doubling(body, results):
    text = f"""(float[2] x) => (y) {{
        {results} = Loop(, true, x, x) <body = step (int64 i, bool c, float[2] a, float[?] all)
            => (bool again, float[2] b, float[?] more, float[2] row) {{
            b = Add(a, a) top = ReduceMax<keepdims=0>(b) again = Less(top, limit) row = Neg(b) {body} }}>
    }}"""
    return parse(text, **CONSTANTS)


STARTS = [{"x": np.float32([start, 1])} for start in (50, 11, 3)]


def test_the_rows_of_a_loop_that_the_data_ends(tmp_path):
    model, path = doubling("more = Identity(all)", "last, same, y"), tmp_path / "m.tflite"
    assert is_static(check_padded(model, STARTS, path, max_length=4))
    feeds = {"x": np.float32([1, 1])}
    assert run_litert(path, feeds)[1] == len(run_onnx(model, feeds)[0]) == 6


def test_a_tensor_that_grows_in_a_loop(tmp_path):
    model, path = doubling("more = Concat<axis=0>(all, b)", "last, y, rows"), tmp_path / "m.tflite"
    assert is_static(check_padded(model, STARTS, path, max_length=10))
    with pytest.raises(RuntimeError):
        run_litert(path, {"x": np.float32([1, 1])})


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"max_length": 5}, "needs --pad-outputs"), ({"max_length": 0, "pad_outputs": True}, "above 0")],
)
def test_a_wrong_bound_is_refused(options, cause):
    assert cause in refusal(synthesizer("y = Relu(frames)"), **options)
