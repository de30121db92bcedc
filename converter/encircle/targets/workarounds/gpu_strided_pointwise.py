"""LiteRT's GPU accelerator runs a 1x1 convolution with integer weights as FULLY_CONNECTED, which has no strides."""

from encircle.ir.builder import Builder
from encircle.ir.compact import Codes, compact_of
from encircle.ir.graph import Graph
from encircle.passes.rewriting import reemitted
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind != "CONV_2D" or op.attrs["strides"] == (1, 1):
                continue
            x, weights, bias = op.inputs
            if (weights.quantization or isinstance(compact_of(weights), Codes)) and weights.shape[1:3] == (1, 1):
                steps = {"begin": (0,) * 4, "end": x.shape, "strides": (1, *op.attrs["strides"], 1)}
                pixels = Builder(each, op.origin).emit("STRIDED_SLICE", x, **steps)
                pixels.quantization = x.quantization
                op.set_inputs([pixels, weights, bias])
                op.attrs |= {"strides": (1, 1)}
