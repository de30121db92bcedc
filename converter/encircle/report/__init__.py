"""Gathers the content of a report, and renders it for the terminal and the browser."""
