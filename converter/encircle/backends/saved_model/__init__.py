"""The SavedModel exporter. It imports TensorFlow, so it runs only in a process of its own."""
