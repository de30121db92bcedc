"""Stands in for ONE's command `one-import-onnx`, with its exit codes and its error line."""

import sys
from collections.abc import Sequence

from encircle.cli.main import set_up
from encircle.cli.onecc.flags import parse_arguments
from encircle.cli.onecc.installation import DRIVER, EXTENSION, install
from encircle.cli.onecc.messages import ShapeFlagError, complain
from encircle.cli.terminal import as_a_command
from encircle.runtimes.process import StageExitError

_FAILED = 255


@as_a_command()
def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(argv)
    except Exception as error:
        complain("ValueError" if isinstance(error, ShapeFlagError) else type(error).__name__, error)
        return error.exit_code if isinstance(error, StageExitError) else _FAILED
    except KeyboardInterrupt:
        complain("KeyboardInterrupt", "interrupted")
        return 130
    return 0


def _run(argv: Sequence[str] | None) -> None:
    arguments = parse_arguments(argv)
    set_up(verbose=bool(arguments.verbose))
    folders = {DRIVER: arguments.install_driver, EXTENSION: arguments.install_extension}
    for name, folder in folders.items():
        if folder:
            print(f"wrote {install(name, folder)}")
    if not any(folders.values()):
        from encircle.cli.onecc.importing import import_onnx

        import_onnx(arguments)


if __name__ == "__main__":
    sys.exit(main())
