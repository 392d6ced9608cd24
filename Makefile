PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_FLAGS ?=

# passes/, frontends/ and backends/ install inside irconv, and mypy has to see them there.
TREE := build/installed-shape

.PHONY: test lint types demo docs format setup

test: lint types
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: setup
	rm -rf $(TREE)
	mkdir -p $(TREE)/irconv
	for path in irconv/* backends frontends passes; do ln -s ../../../$$path $(TREE)/irconv/; done
	cd $(TREE) && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml \
		--cache-dir $(CURDIR)/.mypy_cache --package irconv

demo: setup
	$(BIN)/python examples/digits.py build/demo

docs: setup
	$(BIN)/python docs/generate_operators.py

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[all,dev]"
	touch $@
