"""Gives the profiler's times the names of the ONNX nodes, by the names that the file has for its tensors."""

from collections import deque
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from onnx import NodeProto

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.encode import ORDER_MARK, UNNAMED_MARK
from encircle.backends.flatbuffer.schema import operator_names, text, vector
from encircle.frontend.onnx.walk import node_name
from encircle.report.facts import Facts
from encircle.runtimes.litert_profiler import Event
from encircle.runtimes.timing import Job
from encircle.runtimes.xnnpack_kernels import LAYERS, Operator, seconds_by_operator

_LAYER_NODES = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "MatMulNBits")


def timed_operators(job: Job, events: Sequence[Event], nodes: Sequence[NodeProto]) -> list[Facts]:
    """Return a row for each operator of a job. Without the source's `nodes`, the tensor that a node makes names it."""
    schema, model, _ = container.read(Path(job.path), None)
    graph, kinds = model.subgraphs[job.subgraph], operator_names(schema, model)
    operators: list[Operator] = []
    makers: dict[int, int] = {}
    varying, results = set(vector(graph.inputs)), []
    for index, operator in enumerate(graph.operators or ()):
        inputs, outputs = vector(operator.inputs), vector(operator.outputs)
        earlier = [makers[tensor] for tensor in inputs if tensor in makers]
        operators.append(Operator(kinds[operator.opcodeIndex], earlier, varying.isdisjoint(inputs)))
        makers |= dict.fromkeys(outputs, index)
        varying.update(() if operators[-1].is_constant else outputs)
        results.append(text(graph.tensors[outputs[0]].name) if outputs else "")
    producers = {name: node for node in nodes for name in node.output if name}
    held = {name.partition(ORDER_MARK)[0] for name in results if UNNAMED_MARK not in name}
    rows = []
    for index, seconds in enumerate(seconds_by_operator(operators, events)):
        kind, tensor = operators[index].kind, results[index]
        if tensor not in producers:
            tensor = tensor.partition(UNNAMED_MARK)[0].partition(ORDER_MARK)[0]
        node = producers.get(tensor)
        if node is not None and kind in LAYERS:
            node = _layer_behind(node, producers, held)
        name = node_name(node) if node is not None else tensor or f"operator {index}"
        rows.append({"operator": kind, "node": name, "op_type": node and node.op_type, "seconds": seconds})
    return rows


def _layer_behind(node: NodeProto, producers: Mapping[str, NodeProto], held: Container[str]) -> NodeProto:
    """Return the layer that took in `node`, as a Conv takes in its Relu. The file holds no tensor between the two."""
    queue, seen = deque([node]), set()
    while queue:
        if (each := queue.popleft()).op_type in _LAYER_NODES:
            return each
        names = [name for name in each.input if name in producers and name not in held and name not in seen]
        seen.update(names)
        queue.extend(producers[name] for name in names)
    return node
