"""Measures a float graph on samples and inserts QUANTIZE and DEQUANTIZE, as if the source had come quantized."""
