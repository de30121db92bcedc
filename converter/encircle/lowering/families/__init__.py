"""The lowerings, a file for each family of operators. The registry imports files until it finds an operator."""

USUAL = (
    "arithmetic",
    "shapes",
    "products",
    "convolution",
    "slicing",
    "normalization",
    "selection",
    "activations",
    "casts",
    "constants",
    "pooling",
    "reductions",
    "generators",
    "padding",
    "quantize",
    "indexing",
    "resize",
    "transposed_convolution",
    "control",
    "recurrent",
)
"""These are tried first, in this order, so that most models never pay for importing the others."""
