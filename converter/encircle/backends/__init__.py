"""Writes a graph out: as a flatbuffer, as C++ or a bundle around one, or as a SavedModel."""
