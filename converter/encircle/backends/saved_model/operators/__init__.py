"""What each builtin operator is in TensorFlow, in the forms that TensorFlow's converter turns back into it."""

from encircle.backends.saved_model.operators import control, elementwise, movement, neural, reductions

EXPORTERS = control.EXPORTERS | elementwise.EXPORTERS | movement.EXPORTERS | neural.EXPORTERS | reductions.EXPORTERS
