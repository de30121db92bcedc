"""Measures how much of its source a noisy model keeps. The quantizer and the verification share this measure."""
