"""Taking the weights out of a model, so that its structure can be shared."""
