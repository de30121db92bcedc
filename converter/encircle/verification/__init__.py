"""Runs a source and its converted file on the same inputs, and finds where they part."""
