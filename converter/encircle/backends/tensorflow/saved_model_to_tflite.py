"""Runs TensorFlow's own converter on a SavedModel."""

import argparse
from pathlib import Path

import tensorflow as tf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("output", type=Path)
    parser.add_argument("--unfold-batch-matmul", action="store_true")
    arguments = parser.parse_args()

    converter = tf.lite.TFLiteConverter.from_saved_model(arguments.folder)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    # What has no builtin form becomes a custom operator, which the caller finds in the file and refuses by name.
    converter.allow_custom_ops = True
    converter.unfold_batchmatmul = arguments.unfold_batch_matmul
    converter.canonicalizing_inf_as_min_max_float = False
    arguments.output.write_bytes(converter.convert())


if __name__ == "__main__":
    main()
