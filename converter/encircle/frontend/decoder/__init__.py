"""Decoders of language models: a cache of fixed size, and the bundle that LiteRT-LM runs."""
