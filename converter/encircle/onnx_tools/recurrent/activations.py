"""The activation functions that a recurrent layer can name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from encircle.errors import InvalidModelError
from encircle.onnx_tools.recurrent.emitter import Emitter, T

# The parameters that each function takes, with their defaults.
PARAMETERS: dict[str, dict[str, float]] = {
    "Relu": {},
    "Tanh": {},
    "Sigmoid": {},
    "Softsign": {},
    "Softplus": {},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
}
SPELLINGS = {name.lower(): name for name in PARAMETERS}


@dataclass(frozen=True)
class Activation:
    name: str
    parameters: dict[str, float]
    dtype: np.dtype[Any]

    def __call__(self, emit: Emitter[T], x: T) -> T:
        def number(value: float) -> T:
            return emit.constant(np.array(value, self.dtype))

        match self.name, list(self.parameters.values()):
            case "Affine", [alpha, beta]:
                return emit("Add", emit("Mul", x, number(alpha)), number(beta))
            case "ScaledTanh", [alpha, beta]:
                return emit("Mul", emit("Tanh", emit("Mul", x, number(beta))), number(alpha))
            case "ThresholdedRelu", [alpha]:
                return emit("Where", emit("Greater", x, number(alpha)), x, number(0))
        return emit(self.name, x, **self.parameters)


def parse_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], dtype: np.dtype[Any]
) -> list[Activation]:
    """Alphas and betas are handed out in order, to those functions that take one."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    activations = []
    for written in names:
        name = SPELLINGS.get(written.lower())
        if name is None:
            raise InvalidModelError(f"unknown activation '{written}'")
        parameters = {key: next(given[key], default) for key, default in PARAMETERS[name].items()}
        activations.append(Activation(name, parameters, dtype))
    return activations
