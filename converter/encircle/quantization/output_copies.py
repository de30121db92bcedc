"""The quantizer mixes up an output with the operators that read it too, and hands one the type meant for the other.

So for as long as it has the model, such an output leaves through an operator of its own.
"""

import copy
from collections.abc import Iterable

from encircle.backends.flatbuffer.fields import vector
from encircle.backends.flatbuffer.schema import TFLITE, Table
from encircle.backends.flatbuffer.translate import operator_code
from encircle.quantization.disguise import FREE, KEPT, SAME_SCALE


class Exits:
    """Adds those operators to a disguised `model`."""

    def __init__(self, model: Table, *, in_float: bool) -> None:
        main = model.subgraphs[0]
        read = {index for operator in main.operators or () for index in vector(operator.inputs)}
        first, self._code = len(main.tensors), len(model.operatorCodes)
        model.operatorCodes.append(operator_code(TFLITE, SAME_SCALE))
        main.outputs = list(vector(main.outputs))
        for place, index in enumerate(main.outputs):
            if index in read:
                main.outputs[place] = result = len(main.tensors)
                main.tensors.append(copy.copy(main.tensors[index]))
                main.tensors[result].name = f"{KEPT if in_float else FREE}0_{index}.{place}"
                main.operators.append(TFLITE.new("Operator", opcodeIndex=self._code, inputs=[index], outputs=[result]))
        self._results = range(first, len(main.tensors))

    def remove(self, model: Table) -> None:
        """From the quantized model, whose new tensors and operator codes move up."""
        main, results = model.subgraphs[0], self._results
        sources = {op.outputs[0]: op.inputs[0] for op in main.operators or () if op.opcodeIndex == self._code}

        def renumbered(indices: Iterable[int]) -> list[int]:
            return [index - len(results) * (index >= results.stop) for index in (sources.get(i, i) for i in indices)]

        main.operators = [op for op in main.operators or () if op.opcodeIndex != self._code]
        for holder in (main, *main.operators):
            holder.inputs, holder.outputs = renumbered(vector(holder.inputs)), renumbered(vector(holder.outputs))
        for op in (op for graph in model.subgraphs for op in graph.operators or ()):
            op.opcodeIndex -= op.opcodeIndex > self._code
        del main.tensors[results.start : results.stop], model.operatorCodes[self._code]
