"""Whole groups of operators that have no lowering, and why."""

from encircle.frontend.lowering.registry import refuse

TRAINING = "Adagrad Adam Gradient Momentum"

refuse("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", because="no builtin operator works on text")
refuse("ImageDecoder", because="no builtin operator decodes images; feed the pixels instead")
refuse(*(f"ai.onnx.preview.training::{name}" for name in TRAINING.split()), because="only inference is converted")
