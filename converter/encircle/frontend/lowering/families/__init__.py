"""The lowerings, a file for each family of operators. The registry imports files until it finds an operator."""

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
"""These are tried first, in this order, so that most models never pay for importing the others."""
