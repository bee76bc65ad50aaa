PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test peers

demo: .venv/demo.installed
	$(BIN)/python train_autoencoder.py

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest --quiet --numprocesses 2

# The libraries that the quality benchmarks compare with.
peers: .venv/test.installed
	$(INSTALL) --editable ".[peers]"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.installed: requirements.txt constraints.txt | $(BIN)/pip
	$(INSTALL) --requirement requirements.txt
	touch $@

.venv/test.installed: .venv/demo.installed pyproject.toml
	$(INSTALL) --editable ".[test]"
	touch $@
