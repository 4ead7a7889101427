PYTHON ?= python3
WORKERS ?= 3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-hosts quick lowest lint install cuda-torch bench bench-gpu constraints

demo: install
	$(BIN)/python tune_main.py a

test: lint
	$(PYTEST) --fork-server

# Needs root: the hosts are network namespaces.
test-hosts: install
	$(BIN)/pytest tests/hosts

quick: install
	$(PYTEST) -m "not slow"

lowest:
	PYTHON=$(PYTHON) WORKERS=$(WORKERS) .ci/lowest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(INSTALL) ".[bench]" --quiet
	$(BIN)/python benchmarks/side_by_side.py

bench-gpu: cuda-torch
	$(INSTALL) ".[bench,gpu]" --quiet
	$(BIN)/python benchmarks/keras_epoch.py --gpu
	$(BIN)/python benchmarks/gpu.py

install: .venv/installed $(if $(filter 1,$(GPU)),cuda-torch)
ifeq ($(GPU),1)
	$(INSTALL) ".[dev,gpu]"
else ifeq ($(GPU),keras)
	$(INSTALL) ".[dev,cuda]"
else ifneq ($(GPU),)
	$(error GPU=$(GPU) is not known. Use GPU=1, or GPU=keras for Keras on TensorFlow)
endif

# A CPU build satisfies the pin on torch. With === it does not.
cuda-torch: .venv/installed
	$(BIN)/python -c 'import torch; raise SystemExit(not torch.version.cuda)' || \
		$(BIN)/pip install --constraint constraints.txt $$(sed -n 's/^torch==/torch===/p' constraints.txt)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Tuneyard needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(INSTALL) ".[dev]"
	$(BIN)/python -m compileall -q tuneyard/ data models trainables search_spaces
	touch $@

# Pins what .venv holds now. Local build tags such as +cpu are dropped, so any build satisfies a pin.
constraints:
	$(BIN)/pip list --format=freeze --exclude tuneyard --exclude pip | sed 's/+.*//' > constraints.txt
