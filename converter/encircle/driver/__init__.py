"""Whole jobs, from a source file to an output file: options, stages, the log and the report."""
