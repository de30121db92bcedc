"""Target files: their keys, how they extend each other, and their older forms."""

from encircle.targets import gpu_forms, npu_forms  # noqa: F401 (they add forms that a target file may name)
