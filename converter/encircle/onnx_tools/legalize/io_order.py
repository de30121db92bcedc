"""Numbers inputs and outputs, for tools that sort them by name."""

from onnx import ModelProto, helper

from encircle.onnx_tools.graph.edit import Names, make_names_unique, rename
from encircle.onnx_tools.graph.walk import all_graphs, defined_names, initializer_names


def number_inputs_and_outputs(model: ModelProto) -> None:
    """Prefix each with its position: `0001_a`. A weight listed as an input takes a number, but keeps its name."""
    make_names_unique(model)
    graph = model.graph
    digits = max(4, len(str(max(len(graph.input), len(graph.output)))))
    inputs = [f"{position:0{digits}}_{value.name}" for position, value in enumerate(graph.input, 1)]
    outputs = [f"{position:0{digits}}_{value.name}" for position, value in enumerate(graph.output, 1)]

    weights = initializer_names(graph)
    renamed = {value.name: new for value, new in zip(graph.input, inputs, strict=True) if value.name not in weights}
    for value, new in zip(graph.output, outputs, strict=True):
        renamed.setdefault(value.name, new)

    names = Names(model)
    wanted = {*renamed.values(), *outputs}
    for name in sorted(wanted):
        names.fresh(name)
    in_the_way = {name for inner in all_graphs(graph) for name in defined_names(inner) & wanted} - renamed.keys()
    rename(graph, renamed | {name: names.fresh(name) for name in sorted(in_the_way)})

    # A tensor that is an input too, or an output twice, needs a second name.
    for value, new in zip(graph.output, outputs, strict=True):
        if value.name != new:
            graph.node.append(helper.make_node("Identity", [value.name], [new]))
            value.name = new
