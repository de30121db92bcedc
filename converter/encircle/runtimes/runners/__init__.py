"""One `Runner` for each consumer. Each imports its consumer inside `run`, which only the child process calls."""
