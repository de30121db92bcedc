"""An integer NPU leaves a float model to the CPU, whole and without an error. Such a model is refused."""

from encircle.errors import OptionError
from encircle.ir.graph import Graph
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    computed = [x for op in graph.all_ops() for x in (*op.inputs, *op.outputs) if not x.constant]
    if not any(x.quantization for x in computed) and any(x.dtype.kind == "f" for x in computed):
        raise OptionError(
            f"target '{target.name}' computes in integers only, and all of this model would run in float on the CPU: "
            "add --quantize int8 --calibration DATA"
        )
