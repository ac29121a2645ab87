# The checks of .ci/run but for the tests, with the tools of the environment that ./run has set up.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff check
        entry: .venv/bin/ruff check .
        <<: &whole_tree
          language: system
          pass_filenames: false
          types_or: [python, toml, markdown]
      - id: format
        name: ruff format
        entry: .venv/bin/ruff format --check .
        <<: *whole_tree
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        <<: *whole_tree
      - id: imports
        name: import order
        entry: .venv/bin/lint-imports
        <<: *whole_tree
