"""Defines a target as data: its kernels, its limits on tensors, and the forms of an operator that it can rule out."""
