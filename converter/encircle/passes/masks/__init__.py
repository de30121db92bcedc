"""Masks without huge numbers, which ruin a quantizer's ranges and overflow in float16."""
