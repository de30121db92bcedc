"""Turns a chat template for transformers into one that gives the same tokens in LiteRT-LM."""
