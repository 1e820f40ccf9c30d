# `make demo` and `make test` create the environment in .venv on first use.
PYTHON ?= python3
BIN := .venv/bin
# The release that the tests run against. The package itself takes others.
TORCH := torch==2.13.0
# Most installed modules are never imported, so bytecode is written on first use rather than by pip.
INSTALL := $(BIN)/pip install --quiet --no-compile $(TORCH) --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test walkthroughs lint toolchains

demo: .venv/demo-installed
	$(BIN)/edgemp demo

test: .venv/test-installed toolchains
	$(BIN)/pytest -n auto --dist worksteal --ignore tests/walkthroughs

# These follow the README, the demo, the tutorial, the examples and the ways to install, as a reader would.
walkthroughs: .venv/test-installed toolchains
	$(BIN)/pytest -n auto --dist loadfile tests/walkthroughs

toolchains:
	.ci/toolchains

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[logs,torch]"
	touch $@

.venv/test-installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[dev,logs]"
	touch $@
