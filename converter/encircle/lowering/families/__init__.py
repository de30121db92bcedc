"""The lowerings, a file for each family of operators. The registry imports every file here."""
