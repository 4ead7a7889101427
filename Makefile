PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test quick lint install bench constraints

demo: install
	$(BIN)/python tune_main.py a

test: lint
	$(PYTEST)

quick: install
	$(PYTEST) -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python benchmarks/side_by_side.py

# `make install GPU=keras` adds CUDA for TensorFlow. torch comes with its own.
install: .venv/installed
ifeq ($(GPU),keras)
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev,cuda]"
else ifneq ($(GPU),)
	$(error GPU=$(GPU) is not known. Use GPU=keras; torch needs no option)
endif

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Tuneyard needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

# Pins what .venv holds now. Local build tags such as +cpu are dropped, so any build satisfies a pin.
constraints:
	$(BIN)/pip list --format=freeze --exclude tuneyard --exclude pip | sed 's/+.*//' > constraints.txt
