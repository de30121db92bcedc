"""This package holds the parts that the lowerings of several families are built from."""
