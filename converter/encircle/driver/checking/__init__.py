"""Finds all that a target objects to in a model, and the flags that cure it, without writing a file."""
