"""States the magnitudes by which all stages tell the numbers with which a model hides elements from ordinary ones.

The limits of particular kernels are not here, but with their workarounds.
"""

LARGEST_BIAS = 1e3
"""A mask may add this much to the elements that it shows. A constant with numbers from here to a fill is a slope."""
SMALLEST_FILL = 1e4
"""Exporters fill masks with this magnitude or more. It proves nothing, since a score can be as large."""
SWALLOWING_FILL = 2.0**28
"""Ordinary scores that are added to a fill of this magnitude are lost in its rounding."""
INFINITE = 1e30
"""From this magnitude on a number stands for infinity. Any score below 1e22 that is added to it is lost."""
