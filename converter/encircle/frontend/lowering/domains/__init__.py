"""This package lowers the operators outside ONNX's default set. Importing it registers all of them."""
