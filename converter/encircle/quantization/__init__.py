"""Integer models: kernels for those that come quantized (`native`), and the quantizer for float ones."""
