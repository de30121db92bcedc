"""Fuses each DEQUANTIZE, float operator and QUANTIZE into one integer operator with the same scales."""
