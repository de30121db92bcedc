"""The sizes of the numbers with which models hide elements."""

SMALLEST_FILL = 1e4
"""Exporters fill masks with this or more. It proves nothing: a score can be as large."""
INFINITE = 1e30
"""From here on a number stands for infinity. Any score below 1e22 that is added to it is lost in the rounding."""
