# This project's own checks. After `pip install -e '.[test,lint]'`:
#   dagdispatch submit checks.yaml                # all of them
#   dagdispatch submit checks.yaml --goal types   # one
name: checks
caps: {pytest: 2}                  # each starts two processes, and servers for them
tasks:
  lint: {run: ruff check .}
  format: {run: ruff format --check .}
  types:
    run: mypy
    cache: {inputs: [pyproject.toml, "src/**/*.py"]}
  imports:
    run: lint-imports
    cache: {inputs: [pyproject.toml, "src/**/*.py"]}
  tests:
    dependsOn: [lint]              # a misspelt name shows there in a second
    matrix: {folder: [unit, state, e2e, deploy]}
    run: [pytest, --quiet, --numprocesses=2, "tests/${{ matrix.folder }}"]
    category: pytest
    timeout: 15m
