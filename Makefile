# Each target sets up its own virtual environment on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow test-deepspeed lint

demo: $(VENV)/.base
	$(BIN)/lit-layerstats demo

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadgroup

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -m slow

test-deepspeed: $(VENV)/.deepspeed
	PATH="$(abspath $(BIN)):$$PATH" DS_ACCELERATOR=cpu $(BIN)/pytest -q -m deepspeed

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0 --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable '.[dev]'
	touch $@

$(VENV)/.deepspeed: $(VENV)/.dev
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(INSTALL) deepspeed ninja
	touch $@
