"""Converts a model for a microcontroller, and reads what tflite-micro makes of the file."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

import encircle
from helpers.checks import feeds_for, load_litert, run_micro

MODES = {"float": {}, "int8": {"quantize": "int8"}, "int16x8": {"quantize": "int16x8"}}


def for_micro(model, path, mode="int8", **options):
    """Convert with channels last, and with integer inputs and outputs in a quantized mode. Returns the report."""
    if MODES[mode]:
        samples = [feeds_for(model, seed) for seed in range(2)]
        options = MODES[mode] | {"calibration": samples, "integer_io": True, "min_decibels": -100} | options
    return encircle.convert(model, path, **{"target": "micro", "channels_last": True} | options)


def seeded_inputs(path):
    rng, slots = np.random.default_rng(0), load_litert(path, xnnpack=False).get_input_details()
    spread = {np.float32: 1, np.int8: 40, np.int16: 8000}
    return [(rng.uniform(-3, 3, slot["shape"]) * spread[slot["dtype"]]).astype(slot["dtype"]) for slot in slots]


def outputs_on_micro(path):
    return run_micro(path, seeded_inputs(path))


def assert_identical(path, other):
    for got, want in zip(outputs_on_micro(path), outputs_on_micro(other), strict=True):
        assert np.ptp(want.astype(float)) > 0
        np.testing.assert_array_equal(got, want, strict=True)


def result_of(report):
    return report.to_dict()["result"]


def tables_of(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)


def plain_target(folder):
    """A target like micro, whose files are not lean."""
    path = folder / "plain.toml"
    path.write_text('extends = "micro"\n[format]\nlean = false\n')
    return path
