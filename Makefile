PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PROTOC = PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(1) \
	--grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) proto/omni_proto/v1/coordinator.proto

.PHONY: install demo test test-faults test-install test-gpu simulate lint proto bench pins

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "omnifleet needs Python 3.11 or newer: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[voice,dev]'
	@touch $@

demo: install
	$(BIN)/omni-head run voice --audio pipeline/omni_pipeline/bundled/question.wav --output-dir out

test: install
	$(BIN)/pytest

# Needs etcd and iproute2 on the PATH, and root.
test-faults: install
	$(BIN)/pytest -m faults

# Needs git. Installs the project into new environments.
test-install: install
	$(BIN)/pytest -m install

test-gpu: install
	$(BIN)/pytest -m gpu

SEEDS ?= 20000
simulate: install
	$(BIN)/python -m tests.simulation --seeds $(SEEDS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	rm -rf .venv/proto && mkdir .venv/proto && $(call PROTOC,.venv/proto)
	for file in .venv/proto/omni_proto/v1/*; do diff $$file $${file#.venv/} || exit; done

proto: install
	$(call PROTOC,proto)

bench: install
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.overload

# Records the versions in .venv. A constraint without torch's local label fits its CPU and CUDA builds.
pins:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
