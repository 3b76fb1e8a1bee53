PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint fuzz bench

demo: .venv/examples.installed
	$(BIN)/python -m examples.vae

test: .venv/test.installed .venv/examples.installed
	$(BIN)/python -m pytest

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fuzz: .venv/test.installed
	$(BIN)/python -m tests.fuzz --graphs 10000

# PyTorch is large, and its build depends on the machine: install it yourself to add it to the peers.
bench: .venv/bench.installed .venv/examples.installed
	$(BIN)/python -m benchmarks.speed

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

.NOTPARALLEL:
