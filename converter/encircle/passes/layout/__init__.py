"""Removes transposes by letting each tensor be stored in any order of its axes."""
