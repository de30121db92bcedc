"""This package lowers the operators outside ONNX's default set. Importing it registers all of them."""

from encircle.frontend.lowering.domains import (  # noqa: F401
    aten,
    custom,
    detector_plugins,
    experimental,
    microsoft_attention,
    microsoft_fused,
    microsoft_grouped_attention,
    microsoft_quantized,
    ml_features,
    ml_linear,
    ml_trees,
    qonnx,
)
