"""Installs our commands into ONE's folder of commands, and finds an extension there."""

import filecmp
import os
import sys
from pathlib import Path

from encircle.files import claim, draft_of, writing

DRIVER = "one-import-onnx"
EXTENSION = "one-import-onnx-ext"
_MODULES = {DRIVER: "encircle.cli.one_import_onnx", EXTENSION: "encircle.cli.one_import_onnx_ext"}

# onecc imports these files in its own interpreter, so they use the standard library of any Python 3 and nothing else.
_LAUNCHER = '''\
#!/usr/bin/env python3
"""Starts encircle's {name}, in the Python that has encircle."""

import os
import sys

PYTHON = {python!a}


{hooks}def main():
    # The module takes this file's path as its first argument, to know in which folder it stands.
    start = "import sys; from {module} import main; del sys.argv[0]; sys.exit(main())"
    try:
        os.execv(PYTHON, [PYTHON, "-P", "-c", start] + sys.argv)
    except OSError as error:
        print("{name}: OSError: cannot start encircle's Python %s: %s" % (PYTHON, error.strerror), file=sys.stderr)
        sys.exit(255)


if __name__ == "__main__":
    main()
'''
_DRIVER_HOOKS = f'''\
def get_driver_cfg_section():
    return "{DRIVER}"


'''


def install(name: str, folder: Path) -> Path:
    """Write the driver or the extension into `folder`. A file of ONE's own is kept as `original-<name>`."""
    path = folder / name
    hooks = _DRIVER_HOOKS if name == DRIVER else ""
    with writing(path):
        if path.is_file() and not is_ours(path):
            original = path.with_name(f"original-{name}")  # onecc would load any name that starts with one-import-.
            claim(original, "the copy of ONE's command", lambda kept: filecmp.cmp(kept, path, shallow=False))
            path.replace(original)
        elif path.is_symlink():
            path.unlink()
    claim(path, "the command")
    with draft_of(path) as draft:
        draft.write_text(_LAUNCHER.format(name=name, python=sys.executable, module=_MODULES[name], hooks=hooks))
        draft.chmod(0o755)
    return path


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return b"from encircle.cli." in file.read(4096)


def find_extension() -> Path | None:
    """Return the executable `one-import-onnx-ext` beside the running command."""
    path = Path(sys.argv[0]).resolve().with_name(EXTENSION)
    return path if path.is_file() and os.access(path, os.X_OK) else None
