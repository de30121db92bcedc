"""Writing a graph out, as a flatbuffer or as a SavedModel."""
