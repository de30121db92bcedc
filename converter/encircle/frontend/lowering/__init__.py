"""This package lowers ONNX to the IR. A lowering states what a node computes, whatever the layout or target.

Imports point down this list: `lower`, `supported`, `domains`, `families`, `helpers`, `engine`, `tensors`.
"""
