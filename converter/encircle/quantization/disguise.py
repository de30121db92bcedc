"""A model as the quantizer can take it, and its way back.

The quantizer finds tensors by name, needs those unique across subgraphs, and renames inputs and outputs. It also leaves
in float some operators that have integer kernels. Those get the code of one that it knows and that treats scales alike.
"""

import re
from collections.abc import Collection, Mapping

from encircle.backends.flatbuffer.encode import UNNAMED_MARK
from encircle.backends.flatbuffer.fields import builtin_name, text, vector
from encircle.backends.flatbuffer.schema import TFLITE, Table
from encircle.backends.flatbuffer.translate import operator_code

SAME_SCALE = "UNPACK"
"""Its results get the scale of its one float operand."""
STAND_INS = {
    **dict.fromkeys(("ABS", "ELU", "EXP", "HARD_SWISH", "LEAKY_RELU", "RELU_0_TO_1", "RELU_N1_TO_1"), "GELU"),
    **dict.fromkeys(("DEPTH_TO_SPACE", "EXPAND_DIMS", "REVERSE_V2", "SPLIT_V", "SQUEEZE", "TILE"), SAME_SCALE),
    "MINIMUM": "MAXIMUM",
    "PRELU": "MUL",
    "REDUCE_MAX": "REDUCE_MIN",
    "RELU6": SAME_SCALE,  # which the microcontroller kernel takes for granted
}
WEIGHT_STAND_INS = {"GATHER": "EMBEDDING_LOOKUP"}
"""For the modes that quantize weights alone. That operator takes the indices first."""
KEPT, FREE = "kept", "free"
"""Begin the names of the results of operators that are to stay in float, and of the others."""
_ALIAS = re.compile(r"[a-z]+(\d+)_(\d+)\.(.*)")


class Disguise:
    """Renames the tensors of `model` in place. `kept` are subgraph and index of the results that stay float."""

    def __init__(self, model: Table, kept: Collection[tuple[int, int]]) -> None:
        self._names = [[text(tensor.name) for tensor in graph.tensors] for graph in model.subgraphs]
        self._codes = list(model.operatorCodes or ())
        main = model.subgraphs[0]
        self._ports = [[self._names[0][index] for index in vector(side)] for side in (main.inputs, main.outputs)]
        for number, graph in enumerate(model.subgraphs):
            for index, tensor in enumerate(graph.tensors):
                tensor.name = f"{KEPT if (number, index) in kept else FREE}{number}_{index}."

    def true_name(self, alias: str) -> str | None:
        """None for a tensor that the quantizer added."""
        parts = _ALIAS.fullmatch(alias)
        return self._names[int(parts[1])][int(parts[2])] if parts and not parts[3] else None

    def put_on(self, model: Table, stand_ins: Mapping[str, str]) -> None:
        names = [builtin_name(TFLITE, code) for code in self._codes]
        model.operatorCodes = [
            operator_code(TFLITE, stand_ins[name]) if name in stand_ins else code
            for name, code in zip(names, self._codes, strict=True)
        ]
        self._swap_lookup_operands(model)

    def take_off(self, model: Table) -> None:
        """Give the quantized model its operators, its names and its signature back."""
        self._swap_lookup_operands(model)
        model.operatorCodes[: len(self._codes)] = self._codes
        ports = {name for side in self._ports for name in side}
        for number, graph in enumerate(model.subgraphs):
            for index, tensor in enumerate(graph.tensors):
                alias = text(tensor.name)
                name = self.true_name(alias)
                if name is None or (not number and name in ports):
                    stem = self.true_name(alias.partition(".")[0] + ".")
                    name = f"{stem or alias}{UNNAMED_MARK}{index}"
                if parts := _ALIAS.fullmatch(alias):  # the tensors that the quantizer derives lack their open sizes
                    tensor.shapeSignature = graph.tensors[int(parts[2])].shapeSignature
                tensor.name = name

        main, signature = model.subgraphs[0], model.signatureDefs[0]
        inputs, outputs = (
            dict(zip(names, vector(side), strict=True))
            for names, side in zip(self._ports, (main.inputs, main.outputs), strict=True)
        )
        for name, index in (*inputs.items(), *outputs.items()):
            main.tensors[index].name = name
        signature.inputs, signature.outputs = (
            [TFLITE.new("TensorMap", name=name, tensorIndex=index) for name, index in side.items()]
            for side in (inputs, outputs)
        )

    def _swap_lookup_operands(self, model: Table) -> None:
        pairs = enumerate(zip(self._codes, model.operatorCodes, strict=False))
        lookups = {
            place
            for place, codes in pairs
            if [builtin_name(TFLITE, code) for code in codes] == ["GATHER", "EMBEDDING_LOOKUP"]
        }
        for operator in (operator for graph in model.subgraphs for operator in graph.operators or ()):
            if operator.opcodeIndex in lookups:
                operator.inputs = vector(operator.inputs)[::-1]
