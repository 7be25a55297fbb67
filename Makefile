PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# More than there are cores, since many tests wait for other processes.
WORKERS ?= 4

# The tests start many processes, and the benchmarks time them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lab test-cluster test-kernel test-packaging test-newest-python stress soak lint format proto bench

demo: $(VENV)/.runtime
	$(BIN)/kubeplug demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses=$(WORKERS) --maxschedchunk=1

lab:
	tests/cluster/lab/install
	tests/cluster/lab/install 1.32.3
	tests/cluster/install-systemd

test-cluster: $(VENV)/.dev lab
	$(BIN)/pytest -m cluster

test-kernel: $(VENV)/.dev
	tests/kernel/install
	$(BIN)/pytest -m kernel tests/kernel

test-packaging: $(VENV)/.dev
	tests/packaging/run

test-newest-python:
	tests/packaging/newest-python

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak $(ARGS)

stress: $(VENV)/.dev
	$(BIN)/python -m tests.stress $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

proto: $(VENV)/.dev
	$(BIN)/python -m grpc_tools.protoc -Isrc --python_out=src --pyi_out=src src/kubeplug/wire/proto/*.proto

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ $(VENV)/.runtime
