PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_FLAGS ?= --numprocesses auto --maxprocesses 4 --dist loadfile

# MXNet, which the gluon target is tested in, needs an older numpy than irconv does.
MXNET_VENV ?= .venv-mxnet
IRCONV_MXNET_PYTHON := $(abspath $(MXNET_VENV))/bin/python
export IRCONV_MXNET_PYTHON

# passes/, frontends/ and backends/ install inside irconv, and mypy has to see them there.
TREE := build/installed-shape

.PHONY: test snapshots sweeps models mutations lint types demo bench docs format setup mxnet chromium gpu

test: lint types mxnet chromium
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

snapshots: setup
	IRCONV_WRITE_SNAPSHOTS=1 $(BIN)/python -m pytest tests/snapshots

# Every framework's operators on hard values. Too long for `test`.
sweeps: setup mxnet
	$(BIN)/python -m pytest $(PYTEST_FLAGS) tests/conformance/sweeps

# Pretrained models, which the tests download from the Hugging Face hub.
models: setup
	$(BIN)/python -m pytest tests/models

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

bench: setup
	$(BIN)/python -m benchmarks

mutations: setup
	$(BIN)/python -m benchmarks.mutation

docs: setup
	$(BIN)/python docs/generate_operators.py

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

setup: $(VENV)/.installed

# pip compiles no editable package, and Python may be set to cache no bytecode.
$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[all,dev]"
	$(BIN)/python -m compileall -q irconv backends frontends passes
	touch $@

# Both packages own the same files, so removing one of them breaks the other.
gpu: setup
	$(BIN)/python -m pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
	$(BIN)/python -m pip install --quiet --constraint constraints.txt "onnxruntime-gpu[cuda,cudnn]"

mxnet: $(MXNET_VENV)/.installed

$(MXNET_VENV)/.installed: constraints-mxnet.txt
	test -x $(IRCONV_MXNET_PYTHON) || $(PYTHON) -m venv $(MXNET_VENV)
	$(IRCONV_MXNET_PYTHON) -m pip install --quiet --constraint constraints-mxnet.txt mxnet
	touch $@

# The tests of the HTML page drive a headless browser. Installing Debian's needs root.
chromium:
	command -v chromium || command -v chromium-browser || command -v google-chrome || \
		(apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core)
