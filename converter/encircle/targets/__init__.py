"""What a consumer takes, as data, and the pass that fits a graph to it."""
