# `make demo` and `make test` create the environment in .venv on first use.
PYTHON ?= python3
BIN := .venv/bin
# The release that the tests run against. The package itself takes others.
TORCH := torch==2.13.0

.PHONY: demo test lint

demo: .venv/demo-installed
	$(BIN)/edgemp demo

test: .venv/test-installed
	.ci/toolchains
	$(BIN)/pytest -n auto

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable ".[torch]"
	touch $@

.venv/test-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@
