"""Running other programs and models in child processes, and reading the samples that they run on."""
