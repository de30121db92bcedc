"""Takes the huge numbers out of masks, since they ruin a quantizer's ranges and overflow in float16."""
