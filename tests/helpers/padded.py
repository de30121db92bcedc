"""Compares a file that has padded outputs with its source."""

import numpy as np

import encircle
from helpers.checks import assert_same, run_litert, run_onnx


def check_padded(model, feeds, path, run=run_litert, **options):
    encircle.convert(model, path, pad_outputs=True, **options)
    described = encircle.inspect(path)
    names = [output["name"] for output in described["outputs"]]
    for feed in feeds:
        results = dict(zip(names, run(path, feed), strict=True))
        for name, want in zip(names, run_onnx(model, feed), strict=False):
            got = results[name]
            for axis, count in described["counts"].get(name, {}).items():
                got, unused = np.split(got, results[count], axis)
                assert not unused.any()
            assert_same([got], [want.astype(np.int32) if want.dtype == np.int64 and options.get("int32") else want])
    return described


def is_static(described):
    return all(None not in output["shape"] for output in described["outputs"])
