"""Lists the modes of --quantize."""

from typing import NamedTuple


class Mode(NamedTuple):
    """Says how many bits a mode gives to weights and to activations. Weights of 16 bits are float16."""

    name: str
    weight_bits: int
    activation_bits: int | None = None
    """It is None if the model still computes in floats. Otherwise the mode needs calibration data."""
    widens: bool = False
    """Whether the most sensitive activations get the target's wider type, until the outputs keep --min-decibels."""
    takes_gptq: bool = False
    """Whether a mode that needs no calibration data can use some, to round the weights better."""

    @property
    def calibrates(self) -> bool:
        return self.activation_bits is not None


MODES = {
    mode.name: mode
    for mode in (
        Mode("float16", weight_bits=16),
        Mode("dynamic-int8", weight_bits=8),
        Mode("int4", weight_bits=4, takes_gptq=True),
        Mode("int8", weight_bits=8, activation_bits=8),
        Mode("int16x8", weight_bits=8, activation_bits=16),
        Mode("mixed", weight_bits=8, activation_bits=8, widens=True),
    )
}
