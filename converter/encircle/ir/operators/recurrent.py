"""A whole LSTM layer as one operator."""

from encircle.ir.graph import Value
from encircle.ir.operators.table import Result, common_size, operator
from encircle.ir.operators.traits import Axes, Effect, Scales

SEQUENCE_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
GATES = 4


@operator(
    SEQUENCE_LSTM,
    Axes.FIXED,
    Effect.COMPUTES,
    scales=Scales.GATED,
    options="UnidirectionalSequenceLSTM",
    implied=lambda op: {"activation": "TANH", "time_major": True},
)
def sequence_lstm(x: Value, *parameters: Value) -> Result:
    """`x` is [steps, batch, features], and the state starts at zero. The kernel keeps it until the app resets it.

    Four weights for `x` follow, four for the last output, and four biases: of the input, forget, cell and output gates.
    """
    common_size(x.shape[2], parameters[0].shape[1], "the input's features and the weights")
    return x.dtype, (*x.shape[:2], parameters[0].shape[0])
