"""Measures a float graph on samples, and puts QUANTIZE and DEQUANTIZE into it, as if it had come quantized."""
