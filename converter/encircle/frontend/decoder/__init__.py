"""This package turns a language model's decoder into the fixed-cache signatures that LiteRT-LM runs."""
