"""Avoids, by a rewrite or a refusal, the faults of consumers that no single operator shows."""
