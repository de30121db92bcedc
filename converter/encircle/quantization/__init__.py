"""Integer models: scales and rounded weights for float graphs, and kernels (`native`) for all that have scales."""
