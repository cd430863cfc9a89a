# Each target sets up .venv first. To use an environment of your own: make test VENV=/its/path
VENV ?= .venv
PYTHON ?= python$(shell cat .python-version)
BIN := $(VENV)/bin
INSTALL := PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/python -m pip install --quiet -c constraints.txt
DEPENDENCY_FILES := pyproject.toml requirements.txt constraints.txt

.PHONY: install install-dev demo lint test bench gpu constraints

install: $(VENV)/.glc-core

install-dev: $(VENV)/.glc-dev

$(BIN)/python:
	@$(PYTHON) --version || { \
	  echo "$(PYTHON) is missing. Install it with 'uv python install $$(cat .python-version)'," \
	    "pyenv, conda or your package manager, or give its path: make PYTHON=/its/path" >&2; \
	  exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.glc-core: $(DEPENDENCY_FILES) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.glc-dev: $(DEPENDENCY_FILES) | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.glc-core

demo: install
	$(BIN)/glc demo $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q -n 2 $(ARGS)

bench: install-dev
	$(BIN)/python -m benchmarks $(ARGS)

gpu: install-dev
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks --device cuda $(ARGS)

# Pins the latest release of each library. Run `make test` before committing the result.
constraints: | $(BIN)/python
	$(BIN)/python .ci/update_constraints.py
