"""A seed as a damaged file, and what the public functions and the runtimes make of it."""

import functools
import gc
import math
import random
import warnings
from importlib import resources

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

import encircle
from encircle.driver.run import log_path
from encircle.frontend.onnx.walk import all_bodies, real_inputs
from encircle.ir.interface import ImageInput
from encircle.runtimes.samples import Input, read_samples
from helpers.checks import assert_same, floats, load_litert, parse, run_litert, run_onnx
from helpers.robustness.confinement import Ending, attempt, confined
from helpers.robustness.mutations import damage_bytes, damage_structure, damage_target
from helpers.robustness.originals import TEXTS, original

HARMLESS = ("converted", "refused")
TARGETS = ("litert", "circle", "onert", "micro")
FORMATS = (".tflite", ".circle")
APP_FILES = ("labels.txt", "photo.jpg", "photo.png", "app.tflite")
MOST_FED = 10**6
RUNTIME_SECONDS = 3
TOLERANCE = 1e-3
ROUNDED = {"qdq": 0.03, "qlinear": 0.03}
"""Integer kernels may differ by a step."""


class Trials:
    """Keeps the originals in `folder`. Converting them also loads all modules, once for all children."""

    def __init__(self, folder):
        self.folder = folder
        for name in TEXTS:
            onnx.save(original(name), source := folder / f"{name}.onnx")
            for suffix in FORMATS:
                encircle.convert(source, source.with_suffix(suffix))
        for call in (*self._tools(source, {}), *self._file_tools(source.with_suffix(".tflite"))):
            call()
        self._write_app_files()
        self._write_function_files()
        gc.freeze()  # or each child would copy all pages while it collects

    def run(self, seed):
        """The kind of file, and how its trial ended."""
        rng = random.Random(seed)
        trial = rng.choices([self._onnx, self._flatbuffer, self._target, self._app, self._function], [7, 2, 1, 1, 1])[0]
        return trial.__name__[1:], trial(rng, rng.choice(list(TEXTS)))

    def _onnx(self, rng, name):
        damage = rng.choice([damage_bytes, damage_structure, damage_structure, damage_structure])
        mutant = self._write("mutant.onnx", damage(rng, (self.folder / f"{name}.onnx").read_bytes()))
        output = self._fresh("result" + rng.choice(FORMATS))
        options = {"unroll": rng.random() < 0.3}
        convert = functools.partial(encircle.convert, mutant, output, **options)
        ending = _first_of(convert, *self._tools(mutant, options | {"int32": rng.random() < 0.3}))
        return _judge(ending, mutant, output, ROUNDED.get(name, TOLERANCE))

    def _flatbuffer(self, rng, name):
        suffix = rng.choice(FORMATS)
        mutant = self._write("mutant" + suffix, damage_bytes(rng, (self.folder / (name + suffix)).read_bytes()))
        calls = self._file_tools(mutant)
        if rng.random() < 0.03:  # it starts a process
            calls.append(functools.partial(encircle.verify, self.folder / f"{name}.onnx", mutant))
        return _first_of(*calls)

    def _target(self, rng, name):
        """The result is not run: the target now describes some other runtime."""
        target = rng.choice(TARGETS)
        content = resources.files("encircle").joinpath(f"schemas/{target}.toml").read_bytes()
        mutant = self._write("mutant.toml", rng.choice([damage_bytes, damage_target, damage_target])(rng, content))
        output = self._fresh("result.circle" if target in ("circle", "onert") else "result.tflite")
        return _first_of(functools.partial(encircle.convert, self.folder / f"{name}.onnx", output, target=mutant))

    def _write_app_files(self):
        labels, *photos, output = (self.folder / name for name in APP_FILES)
        labels.write_text("größer\r\nb\nc\nd\ne\n", encoding="utf-8-sig")
        exif = Image.Exif()
        exif[0x0112] = 6
        for photo in photos:
            Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)).save(photo, exif=exif)
        model = parse(
            "(float[1,3,2,2] x) => (y, z) { z = NonZero(x) f = Flatten(x) y = MatMul(f, w) }", w=floats(12, 5)
        )
        encircle.convert(model, output, image_mean=0, image_std=255, labels=labels, pad_outputs=True)

    def _app(self, rng, _):
        """A label file, an image, or a model file with metadata and labels."""
        name = rng.choice(APP_FILES)
        mutant = self._write(f"mutant-{name}", damage_bytes(rng, (self.folder / name).read_bytes()))
        if name == "labels.txt":
            source, output = self.folder / "convolution.onnx", self._fresh("result.tflite")
            return _first_of(functools.partial(encircle.convert, source, output, labels=mutant))
        if name == "app.tflite":
            return _first_of(*self._file_tools(mutant))
        image = ImageInput(name="x", mean=(0,) * 3, std=(1,) * 3, channels_first=True, letterbox=True)
        return _first_of(lambda: list(read_samples(mutant, [Input("x", np.dtype("f4"), (1, 3, 8, 8), image)])))

    def _write_function_files(self):
        """The original with a function, taken apart: its graph, and the function as text and as a model."""
        model = original("functions")
        onnx.save(model, self.folder / "library.onnx")
        (self.folder / "library.txt").write_text(onnx.printer.to_text(model.functions[0]), encoding="utf-8")
        model.ClearField("functions")
        onnx.save(model, self.folder / "caller.onnx")

    def _function(self, rng, _):
        """A file for `--define`."""
        name, damage = rng.choice(
            [("library.txt", damage_bytes), ("library.onnx", damage_bytes), ("library.onnx", damage_structure)]
        )
        mutant = self._write(f"mutant-{name}", damage(rng, (self.folder / name).read_bytes()))
        source, output = self.folder / "caller.onnx", self._fresh("result.tflite")
        return _first_of(functools.partial(encircle.convert, source, output, definitions=mutant))

    def _tools(self, path, options):
        return [
            functools.partial(encircle.inspect, path),
            functools.partial(encircle.legalize, path, self._fresh("legal.onnx"), **options),
            functools.partial(encircle.strip, path, self._fresh("stripped.onnx"), threshold=4),
        ]

    def _file_tools(self, path):
        return [
            functools.partial(encircle.rewrite, path, self._fresh("rewritten.circle")),
            functools.partial(encircle.inspect, path),
        ]

    def _write(self, name, content):
        (self.folder / name).write_bytes(content)
        return self.folder / name

    def _fresh(self, name):
        (self.folder / name).unlink(missing_ok=True)
        return self.folder / name


def _first_of(*calls):
    """How the first call ends, unless any ends badly. A warning is as bad as a traceback: both show our source."""

    def attempt_all():
        warnings.simplefilter("error", RuntimeWarning)
        endings = [attempt(call) for call in calls]
        worst = next((ending for ending in endings if ending.kind == "traceback"), endings[0])
        return Ending("converted", "") if worst.kind == "done" else worst

    ending = confined(attempt_all)
    return ending.detail if ending.kind == "done" else ending


def _judge(ending, source, output, tolerance):
    """LiteRT must run what was written, and agree with onnxruntime if that runs the source."""
    if ending.kind == "refused" and output.exists():
        return Ending("left an output", ending.detail)
    if ending.kind != "converted":
        return ending
    feeds, all_fixed = _feeds(source)
    if feeds is None:
        return ending
    want = confined(run_onnx, str(source), feeds, seconds=RUNTIME_SECONDS)
    got = confined(run_litert, output, feeds, seconds=RUNTIME_SECONDS)
    if want.kind == got.kind == "done":
        if not _is_comparable(source):
            return ending
        comparison = attempt(_compare, got.detail, want.detail, tolerance)
        return ending if comparison.kind == "done" else Ending("different", comparison.detail)
    if got.kind == "done" or (want.kind != "done" and (not all_fixed or _may_fail(output))):
        return ending  # open sizes were guessed, and may not suit the model
    return Ending("unrunnable", f"{got.detail} (onnxruntime: {'runs' if want.kind == 'done' else want.detail})")


def _compare(got, want, tolerance):
    """Kernels differ in what they make of infinities and NaN, so only finite results count."""
    if all(np.isfinite(array).all() for array in want):
        assert_same(got, want, tolerance)


def _is_comparable(source):
    """Random operators draw other numbers in each runtime, and docs/limits.md has the ends of float32."""
    model = onnx.load(source)
    weights = [numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    is_tame = all((np.abs(array) < 1e20).all() for array in weights if array.dtype.kind == "f")
    return is_tame and not any(node.op_type.startswith("Random") for body in all_bodies(model) for node in body.node)


def _may_fail(path):
    """A branch that is invalid in the source fails in the file too, and the conversion says so."""
    return "fails if asked to" in log_path(path).read_text(encoding="utf-8") or _is_too_large(path)


def _is_too_large(path):
    """Whether the model's own tensors are more than a confined runtime has room or time for."""

    def largest():
        return max(math.prod(tensor["shape"].tolist()) for tensor in load_litert(path, False).get_tensor_details())

    ending = confined(largest)
    return ending.kind == "done" and ending.detail > MOST_FED


def _feeds(source):
    """Seeded inputs, or None if they would be too large; and whether the model fixes all their sizes."""
    rng, feeds, all_fixed = np.random.default_rng(0), {}, True
    for value in real_inputs(onnx.load(source, load_external_data=False).graph):
        declared = value.type.tensor_type
        sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in declared.shape.dim]
        shape, all_fixed = [4 if size < 0 else size for size in sizes], all_fixed and -1 not in sizes
        if math.prod(filter(None, shape)) > MOST_FED:
            return None, all_fixed
        dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
        feeds[value.name] = np.asarray(
            rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 2, shape), dtype
        )
    return feeds, all_fixed
