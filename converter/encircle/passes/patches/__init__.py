"""Computes a run of layers patch by patch, so that their large tensors never exist whole."""
