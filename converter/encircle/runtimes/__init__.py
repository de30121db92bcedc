"""Runs other programs and models in child processes, and reads the samples that they run on."""
