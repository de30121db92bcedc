"""DEQUANTIZE, float operator, QUANTIZE becomes one integer operator with the same scales."""
