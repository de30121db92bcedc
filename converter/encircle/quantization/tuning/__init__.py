"""What makes a calibrated model more accurate: rewrites that are exact in float, better rounding, and int16."""
