"""Rewrites what a target lacks into what it has."""
