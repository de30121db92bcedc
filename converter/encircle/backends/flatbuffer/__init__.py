"""Reads and writes TFLite and Circle files: their schemas, their container and what goes into it."""
