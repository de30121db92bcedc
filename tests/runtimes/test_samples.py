"""The forms that --data and --calibration take, and how an array is cut into samples."""

import tracemalloc

import numpy as np
import pytest

from encircle.errors import OptionError
from encircle.runtimes.samples import Input, read_samples
from helpers.checks import floats

FLOAT = np.dtype(np.float32)


def inputs(**dims):
    return [Input(name, FLOAT, each) for name, each in dims.items()]


@pytest.fixture(params=[False, True], ids=["data", "calibration"])
def read(request):
    return lambda data, **dims: list(read_samples(data, inputs(**dims), calibrating=request.param))


@pytest.mark.parametrize("form", ["array", "dict", "list", "npy", "npz", "compressed", "fortran"])
@pytest.mark.parametrize(
    ("dims", "given", "cut"),
    [
        (["t", 1, 8], (50, 1, 8), (1, 50, 1, 8)),
        (["t", 1, 8], (3, 50, 1, 8), (3, 50, 1, 8)),
        ([1, 8], (5, 8), (5, 1, 8)),
        ([2, 8], (6, 8), (3, 2, 8)),
        ([None, 3, 8], (3, 8), (1, 1, 3, 8)),
        ([], (), (1,)),
        ([], (4,), (4,)),
    ],
)
def test_an_array_is_cut_only_if_it_does_not_fit(read, tmp_path, form, dims, given, cut):
    array = floats(*given)
    np.save(tmp_path / "npy.npy", array)
    np.save(tmp_path / "fortran.npy", np.array(array, order="F"))
    np.savez(tmp_path / "npz.npz", array)
    np.savez_compressed(tmp_path / "compressed.npz", x=array.astype(">f8"))
    data = {"array": array, "dict": {"x": array}, "list": [array]} | {path.stem: path for path in tmp_path.iterdir()}
    samples = [sample["x"] for sample in read(data[form], x=dims)]
    np.testing.assert_array_equal(samples, array.reshape(cut), strict=True)


def test_a_dynamic_axis_is_cut_to_match_the_other_inputs(read):
    samples = read({"x": floats(3, 4), "y": floats(3, 2)}, x=[None, 4], y=[1, 2])
    assert [(sample["x"].shape, sample["y"].shape) for sample in samples] == [((1, 4), (1, 2))] * 3
    with pytest.raises(OptionError, match="different numbers of samples: 5 of 'x', 3 of 'y'"):
        read({"x": floats(5, 4), "y": floats(3, 2)}, x=[None, 4], y=[1, 2])


@pytest.mark.parametrize("keys", [("a", "b"), ("arr_0", "arr_1"), ("in_0", "in_1"), ("input_0", "b")])
def test_arrays_are_found_by_name_or_position(read, keys):
    [sample] = read({keys[1]: [2.0], keys[0]: [1.0], "out_0": "unused"}, a=[1], b=[1])
    assert list(sample.items()) == [("a", 1), ("b", 2)]


def test_the_name_of_one_input_is_not_the_position_of_another(read):
    with pytest.raises(OptionError, match="not input 'input_2'"):
        read({"input_1": [1.0]}, input_1=[1], input_2=[1])


def test_a_folder_is_read_in_order_without_hidden_and_other_files(read, tmp_path):
    np.savez(tmp_path / "b.npz", x=[2.0])
    np.save(tmp_path / "a.npy", [1.0])
    for name in ("._a.npy", "notes.txt"):
        (tmp_path / name).write_text("no array")
    assert [sample["x"] for sample in read(tmp_path, x=[1])] == [1, 2]


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_file_that_is_cut_short_is_refused_by_name(read, tmp_path, name):
    (np.save if name == "x.npy" else np.savez)(path := tmp_path / name, floats(100, 8))
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(OptionError, match=f"{name}: it is not a readable"):
        read(path, x=[1, 8])


@pytest.mark.parametrize(
    ("values", "complaint"), [([1, 2], "is int64"), ([np.nan], "not finite"), (np.zeros(0), "is empty")]
)
def test_only_calibration_refuses_what_would_spoil_a_range(values, complaint):
    [sample] = read_samples({"x": values}, inputs(x=[None]))
    np.testing.assert_array_equal(sample["x"], np.float32(values), strict=True)
    with pytest.raises(OptionError, match=f"--calibration: .*{complaint}"):
        list(read_samples({"x": values}, inputs(x=[None]), calibrating=True))


@pytest.mark.parametrize("value", [0.5, 2**40])
def test_integers_are_never_rounded_or_wrapped(value):
    with pytest.raises(OptionError, match="int32 cannot hold"):
        list(read_samples({"i": [value]}, [Input("i", np.dtype(np.int32), [1])]))


def test_memory_follows_one_sample_and_not_the_file(tmp_path):
    np.savez_compressed(path := tmp_path / "many.npz", x=np.ones((200, 2**14), np.float32))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_samples(path, inputs(x=[1, 2**14]), calibrating=True)) == 200
        assert tracemalloc.get_traced_memory()[1] < 20 * 4 * 2**14
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("shape", "rows"), [((6, 5000), 1), ((3000, 4), 1000), ((7, 4), 7)])
def test_a_batch_is_read_a_few_rows_at_a_time(shape, rows):
    array = floats(*shape)
    samples = [each["x"] for each in read_samples(array, [Input("x", FLOAT, ["N", shape[1]], is_batch=True)])]
    assert {len(sample) for sample in samples} == {rows}
    np.testing.assert_array_equal(np.concatenate(samples), array)


def test_a_state_is_zeros_unless_the_data_has_it():
    wanted = [Input("h", FLOAT, [2, "N", None], is_state=True), Input("x", FLOAT, ["N", 4])]
    [absent], [given] = (
        read_samples(data, wanted) for data in (floats(3, 4), {"x": floats(3, 4), "h": floats(2, 3, 5)})
    )
    assert list(absent) == ["h", "x"]
    np.testing.assert_array_equal(absent["h"], np.zeros((2, 3, 1), FLOAT), strict=True)
    np.testing.assert_array_equal(given["h"], floats(2, 3, 5))
