"""Prints a graph for people to read: one line for each operator, with the ONNX node that it came from.

```text
graph(%0 'x': float32[batch,4]):
  %1 'y': float32[batch,2] = FULLY_CONNECTED(%0, float32[2,4], activation=RELU)  # MatMul node 'dense'
  return y=%1
```
"""

import itertools
from collections.abc import Iterator

from encircle.errors import one_line
from encircle.ir import dims
from encircle.ir.dims import Atom, Dim, Expr
from encircle.ir.graph import Graph, Op, Quantization, Value

_SHOWN_ELEMENTS = 6
_SHOWN_ELSEWHERE = ("graphs", "results")


def text_of(graph: Graph) -> str:
    return "".join(f"{one_line(line)}\n" for line in _Printer().lines(graph))


class _Printer:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._values: dict[Value, str] = {}
        self._sizes: dict[Atom, str] = {}
        self._taken: set[str] = set()
        self._definitions: list[str] = []

    def lines(self, graph: Graph) -> list[str]:
        """Return the lines of the graph, and then one definition for each size that is computed from others."""
        return [*self._graph(graph, "graph"), *self._definitions]

    def _graph(self, graph: Graph, title: str) -> Iterator[str]:
        yield f"{title}({', '.join(map(self._define, graph.inputs))}):"
        for op in graph.ops:
            yield f"  {self._op(op)}"
            for role, inner in zip(("then", "else") if op.kind == "IF" else ("while", "do"), op.graphs, strict=False):
                yield from (f"    {line}" for line in self._graph(inner, role))
        labels = [f"{name}=" for name in graph.output_names] or [""] * len(graph.outputs)
        yield f"  return {', '.join(label + self._use(y) for label, y in zip(labels, graph.outputs, strict=True))}"

    def _op(self, op: Op) -> str:
        shown = {name: each for name, each in op.attrs.items() if name not in _SHOWN_ELSEWHERE and each is not None}
        arguments = [*map(self._use, op.inputs), *(f"{name}={self._attribute(each)}" for name, each in shown.items())]
        results = ", ".join(map(self._define, op.outputs))
        return f"{results}{results and ' = '}{op.kind}({', '.join(arguments)})  # {op.origin}"

    def _define(self, value: Value) -> str:
        self._values[value] = f"%{next(self._numbers)}"
        label = f"{self._values[value]} {self._name(value)}"
        return f"{label.rstrip()}: {self._type(value)}"

    def _use(self, value: Value) -> str:
        if not value.constant:
            return self._values.get(value, "%undefined")
        is_short = isinstance(value.size, int) and value.size <= _SHOWN_ELEMENTS
        contents = f" {self._attribute(tuple(value.array.ravel().tolist()))}" if is_short else ""
        return f"{self._name(value)} {self._type(value)}{contents}".lstrip()

    def _name(self, value: Value) -> str:
        order = f"@{self._attribute(value.order)}" if value.order else ""
        return f"'{value.name}'{order}" if value.name else ""

    def _type(self, value: Value) -> str:
        quantization = f" {self._attribute(value.quantization)}" if value.quantization else ""
        return f"{value.dtype}{self._attribute(value.shape)}{quantization}"

    def _attribute(self, attribute: object) -> str:
        match attribute:
            case Quantization() if attribute.blocks:
                return "<a scale for each block>"
            case Quantization(axis=None):
                return f"<scale {attribute.scales[0]:.6g}, zero {attribute.zero_points[0]}>"
            case Quantization():
                return f"<scales {min(attribute.scales):.6g} to {max(attribute.scales):.6g} on axis {attribute.axis}>"
            case tuple():
                return f"[{','.join(map(self._attribute, attribute))}]"
            case Expr():
                return self._dim(attribute)
            case float():
                return f"{attribute:.6g}"
        return str(attribute)

    def _dim(self, dim: Dim) -> str:
        products = (
            "*".join([*([] if factor == 1 and monomial else [str(factor)]), *map(self._atom, monomial)])
            for monomial, factor in dims.terms(dim)
        )
        return "+".join(products).replace("+-", "-")

    def _atom(self, atom: Atom) -> str:
        """Name a dynamic dimension as ONNX does, with a number if another has the same name."""
        if atom not in self._sizes:
            arguments = ", ".join(map(self._dim, atom.arguments))
            name = atom.name if atom.name and atom.name not in self._taken else f"{atom.name}?{len(self._sizes)}"
            self._sizes[atom] = name
            self._taken.add(name)
            if arguments:
                self._definitions.append(f"{name} = {atom.function}({arguments})")
        return self._sizes[atom]
