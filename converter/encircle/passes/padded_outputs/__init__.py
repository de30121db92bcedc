"""--pad-outputs: a tensor whose length depends on the data gets its largest length, and a count of the rows in use."""
