"""Quantizes float graphs, and chooses integer kernels for every graph that has scales.

Each folder imports only those after it: `tuning`, `calibration`, `kernels`, `weights`, `measuring`.
"""
