"""The parts of `encircle build`: its file of settings, its record of what is built, and its processes."""
