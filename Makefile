PYTHON ?= python3
VENV ?= .venv
VLLM_VERSION ?= 0.35.0
VLLM_VENV ?= .venv-vllm
BIN := $(abspath $(VENV))/bin

export PATH := $(BIN):$(PATH)
export DVC_NO_ANALYTICS := 1

.PHONY: run race test test-vllm install

run: install
	$(BIN)/hvd-train --params params.yaml

race: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[race]'
	$(BIN)/python benchmarks/llama_race.py

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

test-vllm: $(VLLM_VENV)/.installed-$(VLLM_VERSION)
	$(VLLM_VENV)/bin/pytest -q tests/in_vllm

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VLLM_VENV)/.installed-$(VLLM_VERSION): pyproject.toml tests/in_vllm/cpu_kernels.py
	rm -f $(VLLM_VENV)/.installed*
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet --editable '.[vllm]' vllm==$(VLLM_VERSION) pytest
	$(VLLM_VENV)/bin/python tests/in_vllm/cpu_kernels.py
	touch $@
