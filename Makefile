PYTHON ?= python3
VENV ?= .venv
VLLM_VERSION ?= 0.35.0
VLLM_VENV ?= .venv-vllm
BIN := $(abspath $(VENV))/bin

export PATH := $(BIN):$(PATH)
export DVC_NO_ANALYTICS := 1
# The tests compile only the modules that they import, and must be able to keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run race test lint pytest test-vllm install

run: install
	$(BIN)/hvd-train --params params.yaml

race: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[race]'
	$(BIN)/python benchmarks/llama_race.py

# mypy takes a minute on one core, so it runs beside the tests.
test: $(VENV)/.installed
	$(MAKE) --no-print-directory --jobs 2 --keep-going lint pytest

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

pytest: $(VENV)/.installed
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

test-vllm: $(VLLM_VENV)/.installed-$(VLLM_VERSION)
	$(VLLM_VENV)/bin/pytest -q tests/in_vllm

install: $(VENV)/.compiled

# pip would compile every module on one core. A few files are for other Pythons, and fail.
$(VENV)/.compiled: $(VENV)/.installed
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/site-packages/.*/tests/' $(VENV)/lib || true
	touch $@

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VLLM_VENV)/.installed-$(VLLM_VERSION): pyproject.toml tests/in_vllm/cpu_kernels.py
	rm -f $(VLLM_VENV)/.installed*
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet --editable '.[vllm]' vllm==$(VLLM_VERSION) pytest
	$(VLLM_VENV)/bin/python tests/in_vllm/cpu_kernels.py
	touch $@
