"""This package lowers ONNX's default operators, with a file for each family. `supported.py` imports them."""
