"""Holds the stages that import TensorFlow, each for a process of its own.

Two run by path and import nothing of ours.
"""
