# The hook uses the tools in .venv, so it checks with the versions that CI has.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and lint-imports
        entry: scripts/lint.sh
        language: script
        pass_filenames: false
        types_or: [python, toml]
