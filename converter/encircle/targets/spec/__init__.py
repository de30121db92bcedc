"""Target files: their keys, how they extend each other, and their older forms."""
