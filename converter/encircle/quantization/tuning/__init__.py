"""Makes a calibrated model more accurate, with rewrites that are exact in float, with GPTQ, and with int16."""
