PYTHON ?= python3
VENV ?= .venv
FIGURES ?= out/gpu-check
FLOORS ?= .venv-floors
TORCH_FLOOR ?= .venv-torch
BIN := $(VENV)/bin

.PHONY: demo test test-gpu test-thorough test-floors test-torch-floor lint gpu-check clean

demo: $(VENV)/.installed
	mkdir -p out
	$(BIN)/opcli run sample-logits sample_data/gpt2-logits.h5 -o out/gpt2-sampled.h5
	$(BIN)/opcli compare out/gpt2-sampled.h5 sample_data/gpt2-logits.h5:/paddle/forward

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m "not thorough"

# Below NVIDIA's libraries these put a stub, which stays loaded.
test-gpu: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal tests/gpu

test-thorough: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m thorough

# The lowest version that pyproject.toml declares of each dependency, in an environment of its own.
test-floors: $(FLOORS)/.installed
	$(FLOORS)/bin/python -m pytest -n auto --maxprocesses 4 --quiet -m floors --ignore tests/pytorch

# PyPI has no build of an old PyTorch for the CPU alone, and conda-forge has.
test-torch-floor:
	micromamba create --quiet --yes --prefix $(abspath $(TORCH_FLOOR)) --channel conda-forge python=3.11 pip \
		"pytorch=$$($(PYTHON) tests/floors.py torch | sed -n 's/^torch==\([0-9.]*\).*/\1/p').0=cpu_generic*"
	$(TORCH_FLOOR)/bin/python -m pip install --quiet --editable . hypothesis pytest pytest-xdist
	$(TORCH_FLOOR)/bin/python -m pytest -n auto --maxprocesses 4 --quiet tests/pytorch

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Installs nothing, so that it runs on a GPU machine with no network. docs/gpu.md lists what $(PYTHON) needs.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(FIGURES)

clean:
	rm -rf $(VENV) $(FLOORS) $(TORCH_FLOOR) .servers out build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -m compileall -q opcli
	touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	$(BIN)/python -m compileall -q opcli
	touch $@ $(VENV)/.installed

$(FLOORS)/.installed: pyproject.toml
	$(PYTHON) -m venv $(FLOORS)
	$(PYTHON) tests/floors.py arrow remote cluster plot >$(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --quiet --requirement $(FLOORS)/floors.txt hypothesis pytest pytest-xdist safetensors
	touch $@
