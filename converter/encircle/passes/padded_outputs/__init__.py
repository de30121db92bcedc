"""Gives each tensor whose length depends on the data its largest length, and counts the rows in use (--pad-outputs)."""
