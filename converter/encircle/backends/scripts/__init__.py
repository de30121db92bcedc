"""Stages that are run by path. They import nothing of encircle, as the onnx-tf environment does not have it."""
