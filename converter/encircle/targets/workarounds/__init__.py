"""Faults of consumers that no single operator shows, and the rewrites or refusals that avoid them."""
