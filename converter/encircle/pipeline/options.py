"""What a conversion is asked to do."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from encircle.errors import OptionError
from encircle.files import StrPath

ROUTES = ("direct", "savedmodel", "onnx-tf")
WEIGHT_MODES = ("float16", "dynamic-int8", "int4")
QUANTIZE_MODES = (*WEIGHT_MODES, "int8", "int16x8")
CALIBRATED_MODES = ("int8", "int16x8")
EDGE_TYPES = ("float32", "int8", "uint8", "int16")
Samples = StrPath | Mapping[str, Any] | Iterable[Any]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `encircle.convert`. A test keeps them in step with its signature and its flags."""

    input_shapes: Mapping[str, Sequence[int | None]] | None = None
    sizes: Mapping[str, int] | None = None
    constants: Mapping[str, Any] | None = None
    definitions: Any = field(default=(), repr=False)
    keep_custom: Sequence[str] = ()
    route: str = "direct"
    target: StrPath | None = None
    circle_schema: str | None = None
    unroll: bool = False
    unroll_rnn: bool = False
    unroll_lstm: bool = False
    unroll_gru: bool = False
    unfold_batch_matmul: bool = False
    int32: bool = False
    channels_last: bool | Sequence[str] = False
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    quantize: str | None = None
    calibration: Samples | None = field(default=None, repr=False)
    integer_io: bool = False
    input_type: str | None = None
    output_type: str | None = None
    per_tensor: bool = False
    states: Mapping[str, str] | None = None
    keep_float: Sequence[str] = ()
    verify: bool = False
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
        if self.data is not None and not self.verify:
            raise OptionError("--data gives the inputs for --verify; add that flag")
        for keyword in ("channels_last", "inputs", "outputs", "keep_custom", "keep_float"):
            if isinstance(name := getattr(self, keyword), str):
                object.__setattr__(self, keyword, (name,))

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
        return self.input_type or default, self.output_type or default

    @property
    def unrolled(self) -> frozenset[str]:
        """The ONNX operators that are to be unrolled."""
        asked = {"RNN": self.unroll_rnn, "LSTM": self.unroll_lstm, "GRU": self.unroll_gru, "Loop": False, "Scan": False}
        return frozenset(kind for kind, alone in asked.items() if alone or self.unroll)
