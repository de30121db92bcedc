"""`python -m encircle` is the `encircle` command."""

from encircle.cli.main import main

raise SystemExit(main())
