"""Names the file that holds an encoder-decoder's `encode`, for a target that reads only one model from a file."""

from pathlib import Path

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.describe import signatures_of
from encircle.backends.flatbuffer.schema import Schema, text
from encircle.files import claim, refuse_irregular


def encoder_file(output: Path) -> Path:
    return output.with_suffix(f".encode{output.suffix}")


def claim_encoder_file(output: Path, schema: Schema) -> Path:
    """Return the name of the file. Only an encoder that an earlier run has left there may be replaced."""

    def is_ours(path: Path) -> bool:
        _, model, _ = container.read(path, schema)
        return text(model.description).startswith("encircle") and list(signatures_of(model)) == ["encode"]

    refuse_irregular(path := encoder_file(output))
    claim(path, "the encoder", is_ours)
    return path
