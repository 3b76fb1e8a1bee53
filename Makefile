PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo examples notebooks test lint fuzz bench

demo: .venv/examples.installed
	$(BIN)/python -m examples.vae

examples: .venv/examples.installed
	$(BIN)/python -m examples

notebooks: .venv/bench.installed
	$(BIN)/python -m benchmarks.notebooks

test: .venv/test.installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

lint: .venv/lint.installed .venv/jax.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fuzz: .venv/test.installed
	$(BIN)/python -m tests.fuzz --graphs 10000 --no-jax

# PyTorch is large, and its build depends on the machine: install it yourself to add it to the peers.
bench: .venv/bench.installed
	$(BIN)/python -m benchmarks.speed

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

.NOTPARALLEL:
