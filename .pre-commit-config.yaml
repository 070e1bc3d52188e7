# `make lint` brings its own pinned tools, so a commit is held to what CI checks.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        files: \.(py|pyi|c|h|toml|md)$
