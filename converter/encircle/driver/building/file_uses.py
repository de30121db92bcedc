"""Finds the files that each output reads and writes, so that none replaces a file of another."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from encircle.driver.boundary import enter_named_files
from encircle.driver.building.settings import Settings, with_paths
from encircle.errors import ConversionError
from encircle.files import Use, guarding, watched_by


class FileUses:
    """Holds the files of one output that are known before it is converted."""

    def __init__(self, name: str, settings: Settings, folder: Path) -> None:
        self.name, self._settings = name, with_paths(settings, folder.joinpath)
        self.read: list[Use] = []
        self.written: list[Use] = []
        self.output: Path = self._settings["output"]
        with self._gathering():  # Whether the output may be a folder is left to the conversion.
            enter_named_files(self._settings, folder_suffixes=[self.output.suffix])

    def on_read(self, use: Use) -> None:
        self.read.append(use._replace(role=f"an input of '{self.name}',"))

    def on_claim(self, use: Use) -> None:
        self.written.append(use._replace(role=f"{use.role} of '{self.name}',"))

    def add_unnamed_inputs(self) -> None:
        """Add the external data of the models, and the exporter's files beside them. This parses the models."""
        from encircle.frontend.decoder.tokenizer import read_tokenizer
        from encircle.frontend.onnx.reading import read

        signatures = self._settings.get("signatures", {}).values()
        sources = [each["source"] for each in (self._settings, *signatures) if "source" in each]
        models = [model for source in sources for model in (source.glob("*.onnx") if source.is_dir() else [source])]
        for model in models:
            with suppress(ConversionError), self._gathering():  # The conversion will say what is wrong.
                read(model)
            if self.output.suffix == ".litertlm":
                with suppress(ConversionError), self._gathering():
                    read_tokenizer(self._settings.get("tokenizer"), model)
        self.read += [Use.of(source / "config.json", "an input") for source in sources if source.is_dir()]

    @contextmanager
    def _gathering(self) -> Iterator[None]:
        with guarding(), watched_by(self):
            yield


def refuse_clashes(outputs: Mapping[str, FileUses], own_files: list[Use]) -> None:
    """Refuse an output that would replace a file of any other, or one of the build's `own_files`."""
    read = {use.path: use for each in outputs.values() for use in each.read}
    written = [use for each in outputs.values() for use in each.written]
    for use in written:
        for other in (*own_files, *read.values(), *written):
            if other is not use:
                use.refuse_to_replace(other)
