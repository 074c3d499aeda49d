PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Some of the pinned releases need Python 3.11. On 3.10, pip chooses the newest that fit.
PINS = $(shell $(PYTHON) -c "import sys; print('-c requirements/pins.txt' * (sys.version_info >= (3, 11)))")
INSTALL = $(BIN)/python -m pip install --quiet $(PINS)

.PHONY: demo test lint test-hosts test-install test-kills test-pretrained bench

demo: $(VENV)/.demo
	@$(BIN)/python examples/digits/demo.py

test: lint
	$(BIN)/python -m pytest -n 2

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-hosts: $(VENV)/.test
	$(BIN)/python -m pytest -m hosts

test-install: $(VENV)/.test
	$(BIN)/python -m pytest -m install

test-kills: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 -m kills

test-pretrained: $(VENV)/.test
	$(BIN)/python -m pytest -m pretrained

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py

$(VENV)/.demo: pyproject.toml requirements/demo.txt requirements/pins.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -r requirements/demo.txt -e ".[torch,paddle]"
	@touch $@

$(VENV)/.test: $(VENV)/.demo requirements/test.txt examples/jax_backend/pyproject.toml
	$(INSTALL) -r requirements/test.txt -e examples/jax_backend
	@touch $@

$(VENV)/.bench: $(VENV)/.test requirements/bench.txt
	$(INSTALL) -r requirements/bench.txt
	@touch $@
