PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# More than there are cores, since many tests wait for other processes.
WORKERS ?= 4
# Directories of tests/ that `make test` leaves out.
WITHOUT ?=
# The cluster's tests run in this many processes, each with a cluster of its own.
LABS ?= 3

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
export TAG ?= v$(VERSION)
IMAGE ?= localhost/kubeplug
HELM ?= helm
CHART := deploy/helm/kubeplug

# The tests start many processes, and the benchmarks time them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lab test-cluster test-kernel test-packaging test-newest-python stress soak fuzz lint format proto bench
.PHONY: lint-workflows test-release check-version wheel chart image push-image push-chart github-release

demo: $(VENV)/.runtime
	$(BIN)/kubeplug demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses=$(WORKERS) --maxschedchunk=1 $(addprefix --ignore=tests/,$(WITHOUT))

lab:
	tests/cluster/lab/install
	tests/cluster/lab/install 1.32.3
	tests/cluster/install-systemd

test-cluster: $(VENV)/.dev lab
	$(BIN)/pytest -m cluster --numprocesses=$(LABS) --dist=loadfile --no-loadscope-reorder --durations=10

test-kernel: $(VENV)/.dev
	tests/kernel/install
	$(BIN)/pytest -m kernel tests/kernel

test-packaging: $(VENV)/.dev
	tests/packaging/run

test-release: lab
	tests/packaging/release

test-newest-python: lab
	tests/packaging/newest-python

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --disable-pip-version-check atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

stress: $(VENV)/.dev
	$(BIN)/python -m tests.stress $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-workflows:
	tests/packaging/lint-workflows

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

proto: $(VENV)/.dev
	$(BIN)/python -m grpc_tools.protoc -Isrc --python_out=src --pyi_out=src src/kubeplug/wire/proto/*.proto

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

check-version:
	@[ "$$TAG" = v$(VERSION) ] || { echo "the tag is $$TAG, but pyproject.toml makes it v$(VERSION)" >&2; exit 1; }
	@for key in version appVersion; do grep -Fqx "$$key: $(VERSION)" $(CHART)/Chart.yaml || \
		{ echo "set $$key in $(CHART)/Chart.yaml to $(VERSION), as in pyproject.toml" >&2; exit 1; }; done

wheel: check-version | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check build
	$(BIN)/python -m build --outdir dist

# Only the packaged copy names the released image.
chart: check-version
	rm -rf build/chart && mkdir -p build && cp -r $(CHART) build/chart
	sed -i 's|^  repository: localhost/kubeplug$$|  repository: $(IMAGE)|' build/chart/values.yaml
	grep -Fqx '  repository: $(IMAGE)' build/chart/values.yaml
	$(HELM) package build/chart --destination dist

# A build adds to a manifest that is already there.
image: check-version
	! podman manifest exists $(IMAGE):$(VERSION) || podman manifest rm $(IMAGE):$(VERSION)
	podman build -f deploy/Containerfile --platform linux/amd64,linux/arm64 --manifest $(IMAGE):$(VERSION) .

push-image: check-version
	podman manifest push --all $(IMAGE):$(VERSION) docker://$(IMAGE):$(VERSION)

push-chart: check-version
	$(HELM) push $(HELM_PUSH_FLAGS) dist/kubeplug-$(VERSION).tgz oci://$(IMAGE)/charts

github-release: check-version
	gh release create v$(VERSION) --verify-tag --generate-notes \
		$(addprefix dist/kubeplug-$(VERSION),-py3-none-any.whl .tar.gz .tgz)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ $(VENV)/.runtime
