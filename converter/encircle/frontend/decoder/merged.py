"""Takes one branch of a merged decoder, in which optimum holds a graph for the first step and one for later ones."""

from encircle.frontend.onnx.cutting import prepare
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import real_inputs

_SWITCH = "use_cache_branch"


def branch_of(model: Model, *, with_past: bool) -> Model:
    """Return the decoder for the steps with or without a past. One that is not merged serves for both."""
    is_merged = any(value.name == _SWITCH for value in real_inputs(model.proto.graph))
    return prepare(model, constants={_SWITCH: with_past}) if is_merged else model
