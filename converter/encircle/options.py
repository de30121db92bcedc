"""Declares each option of a conversion once. The keywords of `convert` and the flags of the commands come from here."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from google.protobuf.message import Message

from encircle.errors import OptionError
from encircle.files import StrPath
from encircle.flags import Flag, Group, Scope, Syntax, Way
from encircle.modes import MODES, Mode

ROUTES = {"direct": None, "savedmodel": Way.SAVEDMODEL_ROUTE, "onnx-tf": Way.ONNX_TF_ROUTE}
IO_TYPES = ("float32", "int8", "uint8", "int16")

Samples = StrPath | Mapping[str, Any] | Iterable[Any]
Results = list[dict[str, Any]]
"""It has the outputs of each sample, as arrays by name."""
Metric = Callable[[Results, Results], float]
"""It takes the results of the converted model and those of the source. Higher is better."""
Definition = StrPath | Message
"""The message is a FunctionProto or a ModelProto. To name those, --help would have to import onnx."""

_OUTPUT, _GRAPH, _APP = Group(None), Group("the graph"), Group("for an app")
_LANGUAGE, _QUANTIZATION, _EVIDENCE = Group("language models"), Group("quantization"), Group("evidence")
_OF_THE_SOURCE = Scope.SIGNATURE | Scope.VERIFY
_TENSORFLOW = (Way.SAVEDMODEL_ROUTE, Way.ONNX_TF_ROUTE, Way.SAVEDMODEL_OUTPUT)
_WITHOUT_SCALES = (Way.SAVEDMODEL_OUTPUT, Way.DECODER)
_WITH_OWN_INTERFACE = (Way.ONNX_TF_ROUTE, Way.DECODER)
_NORMALIZATION = {"both --image-mean and --image-std, in pixel units": lambda options: options.normalization}
_BYTE_UNITS = {None: 1, "k": 10**3, "m": 10**6, "ki": 2**10, "mi": 2**20}
_DETECTIONS = {"--detections": lambda options: options.detections}
_USUAL_CROP = 0.875
"""ImageNet's classifiers see 224 of 256 pixels."""
_MOST_DETECTIONS = 100_000
_VERIFY = {"--verify": lambda options: options.verify}
_CALIBRATED_MODES = ", ".join(name for name, mode in MODES.items() if mode.calibrates or mode.takes_gptq)


def shape(text: str) -> list[int | None]:
    return [None if size == "?" else int(size) for size in text.split(",")] if text else []


def numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Holds the keywords of `encircle.convert`. One that is not declared as a flag is for Python only."""

    target: StrPath | None = _OUTPUT.flag(
        None,
        "--target NAME|FILE",
        "the consumer, such as onert, gpu or micro, or a .toml file (default: by the suffix)",
    )
    circle_schema: str | None = _OUTPUT.flag(
        None, "--circle-schema VERSION", "the version of Circle's schema, from 0.6 to 0.10 (default)"
    )
    route: str = _OUTPUT.flag(
        "direct", "--route ROUTE", "who writes the file; direct (default) needs no TensorFlow", choices=ROUTES
    )

    input_shapes: Mapping[str, Sequence[int | None]] | None = _GRAPH.flag(
        None,
        "--input-shape NAME=1,3,H,W",
        "fix the dynamic dimensions of an input, but for each ?; repeat it for several",
        Syntax.PAIRS,
        parse=shape,
        example="NAME=SIZES, as in x=1,3,224,224",
        scope=_OF_THE_SOURCE | Scope.LEGALIZE,
    )
    sizes: Mapping[str, int] | None = _GRAPH.flag(
        None,
        "--size NAME=N",
        "fix the dimension of this name in all inputs",
        Syntax.PAIRS,
        parse=int,
        example="NAME=NUMBER, as in batch_size=1",
        scope=_OF_THE_SOURCE,
    )
    constants: Mapping[str, Any] | None = _GRAPH.flag(
        None,
        "--constant NAME=VALUE",
        "replace an input by a value",
        Syntax.PAIRS,
        parse=lambda text: json.loads(text.lower()),
        example="NAME=VALUE, as in use_cache=true or rate=16000 or size=[2,3]",
        scope=_OF_THE_SOURCE,
    )
    definitions: Definition | Sequence[Definition] = _GRAPH.flag(
        (),
        "--define FILE",
        "ONNX functions, as a model or as text, that define operators of other domains",
        Syntax.REPEATED,
        scope=Scope.VERIFY,
        is_logged=False,
    )
    inputs: Sequence[str] | None = _GRAPH.flag(
        None, "--inputs A,B", "start at these tensors", Syntax.NAMES, scope=_OF_THE_SOURCE
    )
    outputs: Sequence[str] | None = _GRAPH.flag(
        None, "--outputs C,D", "end at these tensors", Syntax.NAMES, scope=_OF_THE_SOURCE
    )
    keep_custom: Sequence[str] = _GRAPH.flag(
        (),
        "--keep-custom DOMAIN::OP",
        "write this operator as a custom one, whose kernel your app has",
        Syntax.NAMES,
        not_for=_TENSORFLOW,
        needs={
            "a run without --verify, as only your app has the kernel": lambda options: not options.verify,
            "a run without --calibration, as only your app has the kernel": lambda options: options.calibration is None,
        },
    )
    signatures: Mapping[str, Mapping[str, Any]] | None = _GRAPH.flag(
        None,
        "--signature NAME[=MODEL.onnx]",
        "start one of several signatures; the sizes, constants and data that follow are its own",
        Syntax.SIGNATURE,
        not_for=(*_TENSORFLOW, Way.DECODER),
        is_logged=False,
    )
    channels_last: bool | Sequence[str] = _GRAPH.flag(
        False,
        "--channels-last A,B",
        "move axis 1 of these inputs and outputs to the end, as in NHWC (default: all with 4 or 5 axes)",
        Syntax.NAMES,
        not_for=_WITH_OWN_INTERFACE,
    )
    int32: bool = _GRAPH.flag(
        False,
        "--int32",
        "compute int64 in int32, where values beyond 2**31 wrap, and make such inputs and outputs int32",
    )
    float32: bool = _GRAPH.flag(False, "--float32", "allow float64 to be computed in float32", scope=Scope.VERIFY)
    unroll: bool = _GRAPH.flag(False, "--unroll", "leave no loop whose trip count is known")
    unroll_rnn: bool = _GRAPH.flag(False, "--unroll-rnn", "unroll RNN nodes only", scope=Scope.LEGALIZE)
    unroll_lstm: bool = _GRAPH.flag(False, "--unroll-lstm", "unroll LSTM nodes only", scope=Scope.LEGALIZE)
    unroll_gru: bool = _GRAPH.flag(False, "--unroll-gru", "unroll GRU nodes only", scope=Scope.LEGALIZE)
    fuse_lstm: bool = _GRAPH.flag(
        False, "--fuse-lstm", "write an LSTM as one operator, which keeps its state", not_for=_TENSORFLOW
    )
    unfold_batch_matmul: bool = _GRAPH.flag(
        False, "--unfold-batch-matmul", "write FULLY_CONNECTED for BATCH_MATMUL, which some NPU compilers lack"
    )
    max_arena: int | str | None = _GRAPH.flag(
        None,
        "--max-arena BYTES",
        "fit tflite-micro's arena into so many bytes, such as 700K, or refuse",
        not_for=_TENSORFLOW,
    )

    image_mean: float | Sequence[float] | None = _APP.flag(
        None,
        "--image-mean R,G,B",
        "take raw pixels, channels last, and subtract this mean, in pixel units",
        parse=numbers,
        not_for=_WITH_OWN_INTERFACE,
        needs=_NORMALIZATION,
    )
    image_std: float | Sequence[float] | None = _APP.flag(
        None,
        "--image-std R,G,B",
        "divide the pixels by this standard deviation, in pixel units",
        parse=numbers,
        needs=_NORMALIZATION,
    )
    image_input: str | None = _APP.flag(
        None, "--image-input NAME", "the image, if the model has several inputs", needs=_NORMALIZATION
    )
    image_bgr: bool = _APP.flag(
        False, "--image-bgr", "the model wants BGR; the file takes RGB all the same", needs=_NORMALIZATION
    )
    letterbox: bool = _APP.flag(
        False, "--letterbox", "resize image files with grey bars, not by stretching", needs=_NORMALIZATION
    )
    center_crop: bool | float | None = _APP.flag(
        None,
        "--center-crop SHARE",
        f"cut image files to this share of their centre (default: {_USUAL_CROP})",
        Syntax.OPTIONAL,
        parse=float,
        needs=_NORMALIZATION | {"a run without --letterbox": lambda options: not options.letterbox},
    )
    labels: bool | StrPath | None = _APP.flag(
        None,
        "--labels FILE",
        "write metadata with these labels, one in each line (default: the source's)",
        Syntax.OPTIONAL,
        not_for=(*_WITH_OWN_INTERFACE, Way.SAVEDMODEL_OUTPUT),
    )
    softmax: bool | Sequence[str] = _APP.flag(
        False,
        "--softmax A,B",
        "turn these logits into probabilities (default: the labelled or only output)",
        Syntax.NAMES,
        not_for=_WITH_OWN_INTERFACE,
        needs={"a run without --detections": lambda options: not options.detections},
    )
    detections: str | None = _APP.flag(
        None,
        "--detections FORM",
        "the output is boxes in pixels, then class scores: add suppression",
        choices=("xywh", "xyxy"),
        not_for=(*_TENSORFLOW, Way.DECODER),
        needs={"float outputs, so no --output-type": lambda options: options.output_type in (None, "float32")},
    )
    classes: int | None = _APP.flag(
        None, "--classes N", "the number of classes, if no labels tell it", parse=int, needs=_DETECTIONS
    )
    box_axis: int | None = _APP.flag(
        None, "--box-axis N", "the axis of one box and its scores, if both fit", parse=int, needs=_DETECTIONS
    )
    max_detections: int | None = _APP.flag(
        None, "--max-detections N", "keep at most so many (default: 100)", parse=int, needs=_DETECTIONS
    )
    min_score: float | None = _APP.flag(
        None, "--min-score N", "keep the boxes above this score (default: 0.25)", parse=float, needs=_DETECTIONS
    )
    max_overlap: float | None = _APP.flag(
        None, "--max-overlap N", "suppress above this IoU in a class (default: 0.45)", parse=float, needs=_DETECTIONS
    )
    pad_outputs: bool = _APP.flag(
        False,
        "--pad-outputs",
        "give results whose length depends on the data their largest length, and a count",
        not_for=_WITH_OWN_INTERFACE,
    )
    max_length: int | None = _APP.flag(
        None,
        "--max-length N",
        "bound a length that the model itself does not, such as a speech synthesizer's frames",
        parse=int,
        needs={"--pad-outputs": lambda options: options.pad_outputs},
    )

    context: int | None = _LANGUAGE.flag(
        None,
        "--context N",
        "give a decoder, or an encoder-decoder's folder, a fixed cache of so many tokens",
        parse=int,
        not_for=(*_TENSORFLOW, Way.C_OUTPUT),
    )
    tokenizer: StrPath | None = _LANGUAGE.flag(
        None,
        "--tokenizer FILE",
        "the tokenizer.json for a .litertlm, if it is not beside the model",
        scope=Scope.VERIFY,
    )
    chat_template: StrPath | None = _LANGUAGE.flag(
        None, "--chat-template FILE|none", "a Jinja file in place of the model's own template", scope=Scope.VERIFY
    )

    quantize: str | None = _QUANTIZATION.flag(
        None,
        "--quantize MODE",
        "the first three modes round the weights; the others compute in integers",
        choices=MODES,
        not_for=[Way.SAVEDMODEL_OUTPUT],
        needs={
            "--calibration for this mode: real inputs, from which the scales are measured": lambda options: (
                options.calibration is not None or not options.calibrates
            )
        },
    )
    calibration: Samples | None = _QUANTIZATION.flag(
        None,
        "--calibration DATA",
        "an .npz, or a folder of arrays, images or WAV files",
        scope=Scope.SIGNATURE,
        not_for=[Way.DECODER],
        needs={
            f"--quantize with one of {_CALIBRATED_MODES}": lambda options: (
                options.mode and (options.mode.calibrates or options.mode.takes_gptq)
            )
        },
        is_logged=False,
    )
    min_decibels: float | None = _QUANTIZATION.flag(
        None,
        "--min-decibels N",
        "the SQNR that each part of each output must keep (default: 10; mixed aims at 20)",
        parse=float,
        scope=Scope.VERIFY,
        needs={"--quantize": lambda options: options.quantize},
    )
    metric: Metric | None = field(default=None, repr=False)
    min_metric: float | None = None
    integer_io: bool = _QUANTIZATION.flag(
        False, "--integer-io", "make inputs and outputs integers too", not_for=_WITHOUT_SCALES
    )
    input_type: str | None = _QUANTIZATION.flag(
        None,
        "--input-type TYPE",
        "the type of the image, or else of the float inputs",
        choices=IO_TYPES,
        not_for=[Way.DECODER],
    )
    output_type: str | None = _QUANTIZATION.flag(
        None, "--output-type TYPE", "the type of the float outputs", choices=IO_TYPES, not_for=[Way.DECODER]
    )
    per_tensor: bool = _QUANTIZATION.flag(
        False, "--per-tensor", "one scale for each tensor of weights", not_for=[Way.SAVEDMODEL_OUTPUT]
    )
    states: Mapping[str, str] | None = _QUANTIZATION.flag(
        None,
        "--state IN=OUT",
        "this output is fed back to this input",
        Syntax.NAME_PAIRS,
        example="INPUT=OUTPUT, as in h0=hn",
        scope=Scope.SIGNATURE,
        not_for=_WITHOUT_SCALES,
    )
    keep_float: Sequence[str] = _QUANTIZATION.flag(
        (),
        "--keep-float A,B",
        "leave these nodes in float; name a node or its output, with * for any text",
        Syntax.NAMES,
        scope=Scope.SIGNATURE,
        needs={"--quantize": lambda options: options.quantize},
    )

    verify: bool = _EVIDENCE.flag(
        False, "--verify", "run source and result, and fail if they differ", not_for=[Way.SAVEDMODEL_OUTPUT]
    )
    data: Samples | None = _EVIDENCE.flag(
        None,
        "--data DATA",
        "the inputs to verify on: an .npz, an .npy, an image, a WAV file or a folder (default: seeded ones)",
        scope=_OF_THE_SOURCE,
        needs=_VERIFY,
        is_logged=False,
    )
    outputs_only: bool = _EVIDENCE.flag(
        False, "--outputs-only", "compare no inner tensors, which is quicker", scope=Scope.VERIFY, needs=_VERIFY
    )
    report: StrPath | Sequence[StrPath] | None = _EVIDENCE.flag(
        None, "--report FILE", "write a .json or .html report; repeat it for both", Syntax.REPEATED, scope=Scope.VERIFY
    )
    strict: bool = _EVIDENCE.flag(False, "--strict", "fail on any warning", scope=Scope.VERIFY)
    save_intermediate: bool = _EVIDENCE.flag(
        False, "--save-intermediate", "keep the graph after each stage, or TensorFlow's files, beside the output"
    )

    def __post_init__(self) -> None:
        for keyword, flag in FLAGS.items():
            value = getattr(self, keyword)
            if flag.choices and value is not None and value not in flag.choices:
                raise OptionError(f"{flag.name} takes {', '.join(flag.choices)}, not {value!r}")
            if flag.syntax is Syntax.NAMES and isinstance(value, str):
                object.__setattr__(self, keyword, (value,))
        if self.min_decibels is not None and not math.isfinite(self.min_decibels):
            raise OptionError(f"--min-decibels takes a number, such as 20, not {self.min_decibels!r}")
        if self.max_arena is not None:
            _byte_count(self.max_arena, "--max-arena")
        if self.max_length is not None and self.max_length < 1:
            raise OptionError(f"--max-length takes a number above 0, not {self.max_length}")
        if (self.metric is None) != (self.min_metric is None):
            raise OptionError("metric and min_metric need each other")
        if self.min_metric is not None and math.isnan(self.min_metric):
            raise OptionError("min_metric takes a number, not nan")
        if self.metric and self.min_decibels is not None:
            raise OptionError("metric takes the place of min_decibels, so give only one of them")
        if self.normalization and min(self.normalization[1]) <= 0:
            raise OptionError(f"--image-std takes numbers above 0, not {self.image_std}")
        if self.normalization and self.input_type == "int16":
            raise OptionError("an image takes --input-type uint8, int8 or float32")
        self._check_limits_for_apps()

    def _check_limits_for_apps(self) -> None:
        if self.crop is not None and not 0 < self.crop <= 1:
            raise OptionError(f"--center-crop takes a share above 0 and up to 1, not {self.crop}")
        for keyword in ("min_score", "max_overlap"):
            if (share := getattr(self, keyword)) is not None and not 0 <= share <= 1:
                raise OptionError(f"{FLAGS[keyword].name} takes a number from 0 to 1, not {share}")
        for keyword in ("classes", "max_detections"):
            if (count := getattr(self, keyword)) is not None and count not in range(1, _MOST_DETECTIONS + 1):
                raise OptionError(f"{FLAGS[keyword].name} takes a count from 1 to {_MOST_DETECTIONS:,}, not {count}")

    def refuse_for(self, ways: Collection[Way | None]) -> None:
        """Refuse the first option that a conversion of these kinds cannot honour."""
        for flag in self._given_flags():
            for way in flag.not_for:
                if way in ways:
                    raise OptionError(f"{way.value} does not take {flag.name}")

    def check_needs(self) -> None:
        """Refuse the first option that lacks another one that it needs."""
        for flag in self._given_flags():
            for need, is_met in flag.needs.items():
                if not is_met(self):
                    raise OptionError(f"{flag.name} needs {need}")
        if self.metric and self.context is not None:
            raise OptionError(f"{Way.DECODER.value} does not take metric")
        if self.metric and not (self.quantize and (self.calibration is not None or self.verify)):
            raise OptionError("metric needs quantize, and calibration or verify for the samples")

    def _given_flags(self) -> list[Flag]:
        return [flag for keyword, flag in FLAGS.items() if _is_given(getattr(self, keyword), flag)]

    @property
    def is_direct(self) -> bool:
        """Whether the file is written from our graph, and not by TensorFlow's converter."""
        return ROUTES[self.route] is None

    @property
    def mode(self) -> Mode | None:
        return MODES[self.quantize] if self.quantize else None

    @property
    def calibrates(self) -> bool:
        return self.mode is not None and self.mode.calibrates

    @property
    def rounds_weights(self) -> bool:
        """Whether only the weights are quantized, so that the model still computes in floats."""
        return self.mode is not None and not self.mode.calibrates

    @property
    def sets_scales(self) -> bool:
        """Whether any option puts quantization parameters into the file, which TensorFlow would lose."""
        has_integers = set(self.io_types) != {"float32"} or self.input_type == "int8"
        return bool(self.quantize or self.per_tensor or self.states) or has_integers

    @property
    def io_types(self) -> tuple[str, str]:
        """The types of the float inputs but the image, and of the float outputs.

        "integer" stands for the type of the kernels beside them.
        """
        default = "integer" if self.integer_io else "float32"
        inputs = (self.image_mean is None and self.input_type) or default
        takes_uint8_pixels = self.image_mean is not None and self.input_type in (None, "uint8")
        has_int16 = self.mode is not None and self.mode.activation_bits == 16
        if self.detections:
            return inputs, "float32"
        if self.integer_io and self.labels and takes_uint8_pixels and not has_int16:
            return inputs, self.output_type or "uint8"  # MediaPipe takes no int8.
        return inputs, self.output_type or default

    @property
    def is_for_an_app(self) -> bool:
        """Whether any option is given whose meaning depends on the model's inputs and outputs."""
        return bool(self.normalization or self.labels not in (None, False) or self.softmax or self.detections)

    @property
    def crop(self) -> float | None:
        if self.center_crop is None or self.center_crop is False:
            return None
        return _USUAL_CROP if self.center_crop is True else float(self.center_crop)

    @property
    def detection_limits(self) -> dict[str, Any]:
        """The limits of --detections that are given, by keyword, as plain numbers."""
        kinds = {"max_detections": int, "min_score": float, "max_overlap": float}
        return {name: kind(getattr(self, name)) for name, kind in kinds.items() if getattr(self, name) is not None}

    @property
    def normalization(self) -> tuple[list[float], list[float]] | None:
        """The image's mean and standard deviation, if both are given."""
        if self.image_mean is None or self.image_std is None:
            return None
        return _floats(self.image_mean, "--image-mean"), _floats(self.image_std, "--image-std")

    @property
    def arena_limit(self) -> int | None:
        return None if self.max_arena is None else _byte_count(self.max_arena, "--max-arena")

    @property
    def unrolled(self) -> frozenset[str]:
        """The ONNX operators that are to be unrolled."""
        asked = {"RNN": self.unroll_rnn, "LSTM": self.unroll_lstm, "GRU": self.unroll_gru, "Loop": False, "Scan": False}
        return frozenset(kind for kind, alone in asked.items() if alone or self.unroll)


FLAGS: dict[str, Flag] = {each.name: each.metadata[Flag] for each in fields(Options) if Flag in each.metadata}
"""Maps each keyword to its flag."""
NOT_FOR_CHECK = ("route", "tokenizer", "chat_template", "verify", "data", "outputs_only", "report", "save_intermediate")
"""These keywords are about a file that is written, so `check` takes all others."""


def keywords_for(scope: Scope) -> list[str]:
    return [keyword for keyword, flag in FLAGS.items() if scope in flag.scope]


def _is_given(value: object, flag: Flag) -> bool:
    """A single value may be 0, or an array, whose truth NumPy refuses to tell."""
    if flag.metavar and flag.syntax is Syntax.VALUE:
        return value is not None
    return value is not None and bool(len(value) if isinstance(value, Collection) and flag.metavar else value)


def _byte_count(given: object, flag: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?([km]i?)?b?", str(given).lower())
    count = round(float(found[1]) * _BYTE_UNITS[found[2]]) if found else 0
    if count < 1:
        raise OptionError(f"{flag} takes a number of bytes, such as 700000, 700K or 512KiB, not {given!r}")
    return count


def _floats(given: Any, flag: str) -> list[float]:
    try:
        floats = [float(each) for each in (given if isinstance(given, Iterable) else [given])]
    except (TypeError, ValueError):
        floats = []
    if isinstance(given, str) or not floats or not all(map(math.isfinite, floats)):
        raise OptionError(f"{flag} takes a number, or one for each channel, not {given!r}")
    return floats
