"""Converts ONNX models to TensorFlow Lite and Circle."""
