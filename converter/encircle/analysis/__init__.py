"""Finds facts about a graph. Nothing here changes a graph, or knows a target."""
