"""What a conversion is asked to do."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from encircle.errors import OptionError
from encircle.files import StrPath

ROUTES = ("direct", "savedmodel", "onnx-tf")
BUNDLE = ".litertlm"
WEIGHT_MODES = ("float16", "dynamic-int8", "int4")
QUANTIZE_MODES = (*WEIGHT_MODES, "int8", "int16x8", "mixed")
CALIBRATED_MODES = ("int8", "int16x8", "mixed")
EDGE_TYPES = ("float32", "int8", "uint8", "int16")
OWN_TO_A_SIGNATURE = (
    "input_shapes",
    "sizes",
    "constants",
    "inputs",
    "outputs",
    "calibration",
    "states",
    "keep_float",
    "data",
)
Samples = StrPath | Mapping[str, Any] | Iterable[Any]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `encircle.convert`. A test keeps them in step with its signature and its flags."""

    input_shapes: Mapping[str, Sequence[int | None]] | None = None
    sizes: Mapping[str, int] | None = None
    constants: Mapping[str, Any] | None = None
    definitions: Any = field(default=(), repr=False)
    keep_custom: Sequence[str] = ()
    signatures: Mapping[str, Mapping[str, Any]] | None = field(default=None, repr=False)
    context: int | None = None
    tokenizer: StrPath | None = None
    route: str = "direct"
    target: StrPath | None = None
    circle_schema: str | None = None
    unroll: bool = False
    unroll_rnn: bool = False
    unroll_lstm: bool = False
    unroll_gru: bool = False
    fuse_lstm: bool = False
    unfold_batch_matmul: bool = False
    int32: bool = False
    float32: bool = False
    channels_last: bool | Sequence[str] = False
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    image_mean: float | Sequence[float] | None = None
    image_std: float | Sequence[float] | None = None
    image_input: str | None = None
    image_bgr: bool = False
    letterbox: bool = False
    labels: StrPath | None = None
    pad_outputs: bool = False
    quantize: str | None = None
    calibration: Samples | None = field(default=None, repr=False)
    min_decibels: float | None = None
    integer_io: bool = False
    input_type: str | None = None
    output_type: str | None = None
    per_tensor: bool = False
    states: Mapping[str, str] | None = None
    keep_float: Sequence[str] = ()
    verify: bool = False
    outputs_only: bool = False
    data: Samples | None = field(default=None, repr=False)
    report: StrPath | Sequence[StrPath] | None = None
    save_intermediate: bool = False

    def __post_init__(self) -> None:
        if self.route not in ROUTES:
            raise OptionError(f"unknown route {self.route!r}: --route takes {', '.join(ROUTES)}")
        if self.quantize not in (None, *QUANTIZE_MODES):
            raise OptionError(f"unknown mode {self.quantize!r}: --quantize takes {', '.join(QUANTIZE_MODES)}")
        for flag, name in (("--input-type", self.input_type), ("--output-type", self.output_type)):
            if name not in (None, *EDGE_TYPES):
                raise OptionError(f"unknown type {name!r}: {flag} takes {', '.join(EDGE_TYPES)}")
        if self.fuse_lstm and self.route != "direct":
            raise OptionError("--fuse-lstm needs --route direct")
        if self.min_decibels is not None:
            if self.quantize != "mixed":
                raise OptionError("--min-decibels needs --quantize mixed")
            if not isinstance(self.min_decibels, Real) or not math.isfinite(self.min_decibels):
                raise OptionError(f"--min-decibels takes a number, such as 20, not {self.min_decibels!r}")
        if self.data is not None and not self.verify:
            raise OptionError("--data gives the inputs for --verify; add that flag")
        if self.outputs_only and not self.verify:
            raise OptionError("--outputs-only says what --verify compares; add that flag")
        self._check_app_flags()
        for keyword in ("channels_last", "inputs", "outputs", "keep_custom", "keep_float"):
            if isinstance(name := getattr(self, keyword), str):
                object.__setattr__(self, keyword, (name,))

    def _check_app_flags(self) -> None:
        has_picture = self.image_mean is not None or self.image_std is not None
        if has_picture or self.image_input is not None or self.image_bgr or self.letterbox:
            if self.image_mean is None or self.image_std is None:
                raise OptionError("a picture input needs both --image-mean and --image-std, in pixel units")
            _numbers(self.image_mean, "--image-mean")
            if min(_numbers(self.image_std, "--image-std")) <= 0:
                raise OptionError(f"--image-std takes numbers above 0, not {self.image_std}")
            if self.input_type == "int16":
                raise OptionError("a picture takes --input-type uint8, int8 or float32")
        if self.route == "onnx-tf" and (has_picture or self.labels is not None or self.pad_outputs):
            raise OptionError("--route onnx-tf takes none of --image-mean, --labels and --pad-outputs")

    @property
    def normalization(self) -> tuple[list[float], list[float]] | None:
        """The picture's mean and deviation."""
        if self.image_mean is None:
            return None
        return _numbers(self.image_mean, "--image-mean"), _numbers(self.image_std, "--image-std")

    @property
    def calibrates(self) -> bool:
        return self.quantize in CALIBRATED_MODES

    @property
    def rounds_weights(self) -> bool:
        """Only those, so that the model still computes in floats."""
        return self.quantize in WEIGHT_MODES

    @property
    def edge_types(self) -> tuple[str, str]:
        """Of the float inputs and outputs. "integer" is the type of the kernels beside them."""
        default = "integer" if self.integer_io else "float32"
        takes_uint8_pixels = self.image_mean is not None and self.input_type in (None, "uint8")
        if self.integer_io and self.labels and takes_uint8_pixels and self.quantize != "int16x8":
            return self.input_type or default, self.output_type or "uint8"  # MediaPipe takes no int8
        return self.input_type or default, self.output_type or default

    @property
    def unrolled(self) -> frozenset[str]:
        """The ONNX operators that are to be unrolled."""
        asked = {"RNN": self.unroll_rnn, "LSTM": self.unroll_lstm, "GRU": self.unroll_gru, "Loop": False, "Scan": False}
        return frozenset(kind for kind, alone in asked.items() if alone or self.unroll)


def _numbers(given: Any, flag: str) -> list[float]:
    try:
        numbers = [float(each) for each in (given if isinstance(given, Iterable) else [given])]
    except (TypeError, ValueError):
        numbers = []
    if isinstance(given, str) or not numbers or not all(map(math.isfinite, numbers)):
        raise OptionError(f"{flag} takes a number, or one for each channel, not {given!r}")
    return numbers
