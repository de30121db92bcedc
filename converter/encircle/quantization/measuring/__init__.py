"""Runs graphs on the calibration data, and gathers statistics of their tensors."""
