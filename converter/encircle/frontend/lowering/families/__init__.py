"""This package lowers ONNX's default operators, with a file for each family. `supported.py` imports them."""

USUAL = (
    "arithmetic",
    "shapes",
    "products",
    "convolution",
    "slicing",
    "normalization",
    "activations",
    "casts",
    "generators",
    "pooling",
    "reductions",
    "quantize",
    "indexing",
    "resize",
    "transposed_convolution",
    "control_flow",
    "recurrent",
)
