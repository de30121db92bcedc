"""Rounds weights for every mode, and stores them for a model that computes in floats."""
