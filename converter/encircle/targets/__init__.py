"""Describes what each consumer takes, and rewrites a graph until it fits.

The subpackages import only those before them: `spec`, `decompositions`, `fit`, `workarounds`.
"""
