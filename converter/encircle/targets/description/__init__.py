"""Target files: their keys, how they extend each other, and their older forms."""

from encircle.targets import npu_forms  # noqa: F401 (it adds forms that a target file may name)
