"""Facts about a graph that hold for every input. Nothing here changes a graph, or knows a target."""
