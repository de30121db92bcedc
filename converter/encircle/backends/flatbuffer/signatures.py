"""The signatures of a finished file."""

from pathlib import Path

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.fields import text
from encircle.backends.flatbuffer.schema import Schema, Table
from encircle.errors import OptionError
from encircle.files import writing


def signatures_of(model: Table) -> dict[str, Table]:
    return {text(each.signatureKey): each for each in getattr(model, "signatureDefs", None) or ()}


def subgraph_of(signature: Table) -> int:
    """Older schemas have signatures of the first subgraph only."""
    return int(getattr(signature, "subgraphIndex", 0))


def copy_with_first(path: Path, schema: Schema | None, name: str, folder: Path) -> Path:
    """A copy in which the signature `name` is the only one, and the first subgraph: the one that every runner runs."""
    schema, model, buffers = container.read(path, schema)
    signatures = signatures_of(model)
    if name not in signatures:
        raise OptionError(f"--signature: {path} has no signature '{name}'; it has {', '.join(signatures) or 'none'}")
    chosen = signatures[name]
    if place := subgraph_of(chosen):  # no operator calls the subgraph of a signature, so no index has to follow
        model.subgraphs[0], model.subgraphs[place] = model.subgraphs[place], model.subgraphs[0]
        chosen.subgraphIndex = 0
    model.signatureDefs, copy = [chosen], folder / f"signature{path.suffix}"
    with writing(copy), copy.open("wb") as file:
        container.write(file, schema, model, buffers)
    return copy
