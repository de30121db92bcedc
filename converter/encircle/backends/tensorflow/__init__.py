"""The stages that import TensorFlow, each in a process of its own. Two are run by path, and import nothing of ours."""
