"""argparse takes any unique start of a flag. A start that was unique in the first release keeps its meaning."""

from collections.abc import Sequence

_FIRST_FLAGS = {
    "convert": """
        --calibration --channels-last --circle-schema --data --help --input-shape --inputs --int32 --integer-io
        --keep-float --output --outputs --quantize --quiet --report --route --save-intermediate --target
        --unfold-batch-matmul --unroll --unroll-gru --unroll-lstm --unroll-rnn --verbose --verify
    """,
    "verify": "--data --help --input-shape --inputs --outputs --quiet --report --target --tolerance",
}


def spelled_out(words: Sequence[str]) -> list[str]:
    """The words of a command line, with those abbreviations in full."""
    flags, result = _FIRST_FLAGS.get(next(iter(words), ""), "").split(), list(words)
    for place, word in enumerate(words):
        if word == "--":
            break
        start, equals, value = word.partition("=")
        if start.startswith("--") and len(meant := [flag for flag in flags if flag.startswith(start)]) == 1:
            result[place] = meant[0] + equals + value
    return result
