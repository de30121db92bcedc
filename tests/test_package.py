"""The package installs from any clone."""

from pathlib import Path

SOURCE = Path(__file__).parent.parent / "converter"


def test_the_package_holds_no_symbolic_link():
    """Git for Windows checks a link out as a text file, so what it leads to would be missing there."""
    assert [path for path in SOURCE.rglob("*") if path.is_symlink()] == []
    assert (SOURCE / "encircle/schemas/litert.toml").is_file()
