PROFILE ?= demo
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# Commands, notebooks and tests all read the data folder from this variable.
ifdef DATA_DIR
export CONTEXTCLAIM_DATA_DIR = $(DATA_DIR)
endif

.PHONY: reproduce test lint test-slow test-services test-gpu benchmark lab export

reproduce: $(VENV)/installed
	$(BIN)/contextclaim run --profile "$(PROFILE)" $(ARGS)

test: lint
	$(BIN)/pytest -n 2

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -n 2 -m slow

test-services: $(VENV)/installed-dev
	$(BIN)/pytest tests/services

test-gpu: $(VENV)/installed-dev
	$(BIN)/pytest tests/gpu

benchmark: $(VENV)/installed-benchmark
	$(BIN)/contextclaim benchmark $(ARGS)

lab: $(VENV)/installed-lab
	$(BIN)/jupyter lab nbs/index.ipynb

export: $(VENV)/installed-dev
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# torch goes first and alone, so that pip's own settings decide between its CPU and CUDA builds.
$(VENV)/installed: settings.ini constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
