#!/usr/bin/env python3
"""Runs atheris (`pip install atheris`) on a parser written here. Anything but a refusal stops it.

usage: fuzz_parsers.py onnx|flatbuffer|target|config|einsum [libFuzzer's flags, such as -max_total_time=60]
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
with atheris.instrument_imports(include=["encircle"]):
    import encircle
    from encircle.cli.onecc.config import read_section
    from encircle.cli.onecc.flags import parse_shapes
    from encircle.frontend.lowering.lower import lower
    from encircle.frontend.lowering.supported import register_all
    from encircle.frontend.onnx import reading as reader
    from encircle.targets.loading import load_target
    from helpers.checks import parse
    from helpers.robustness.originals import TEXTS, original

    register_all()

PRODUCT = parse('(float[2,3,3] a, float[3,2] b) => (float[] y) { y = Einsum<equation="...ij,jk">(a, b) }')


def onnx_file(path: Path) -> None:
    reader.LARGE_BYTES = 16  # so that small files take the way of large ones
    reader.read(path)


def flatbuffer(path: Path) -> None:
    encircle.inspect(path)
    encircle.rewrite(path, path.with_suffix(".circle"))


def target(path: Path) -> None:
    load_target(path)


def config(path: Path) -> None:
    values = read_section(path, "s", ["shapes"], ["on"])
    with contextlib.suppress(ValueError):  # the refusal that one-import-onnx names
        parse_shapes("--input_shapes", str(values.get("shapes")), PRODUCT.graph.input)


def einsum(path: Path) -> None:
    PRODUCT.graph.node[0].attribute[0].s = path.read_bytes()
    lower(reader.read(PRODUCT))


def flatbuffers(scratch: Path) -> list[bytes]:
    return [encircle.convert(original(name), scratch / "seed.tflite").output.read_bytes() for name in TEXTS]


PARSERS = {
    "onnx": (onnx_file, lambda _: [original(name).SerializeToString() for name in TEXTS]),
    "flatbuffer": (flatbuffer, flatbuffers),
    "target": (target, lambda _: [b'extends = "gpu"\ntensors.rank = 4\noperators.ADD = { without = ["scalar"] }']),
    "config": (config, lambda _: [b"[s]\nshapes=a[2,3,3],b[3,2] # sizes\non=True\n"]),
    "einsum": (einsum, lambda _: [b"...ij,jk", b"bii,ib->b"]),
}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in PARSERS:
        sys.exit(__doc__)
    parser, seeds = PARSERS[sys.argv[1]]
    scratch = Path(tempfile.mkdtemp())  # libFuzzer ends the process, so the corpus stays
    (corpus := scratch / "corpus").mkdir()
    for number, seed in enumerate(seeds(scratch)):
        (corpus / str(number)).write_bytes(seed)

    def try_one(content: bytes) -> None:
        (path := scratch / "case.tflite").write_bytes(content)
        with contextlib.suppress(encircle.ConversionError):
            parser(path)

    atheris.Setup([sys.argv[0], str(corpus), *sys.argv[2:]], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
