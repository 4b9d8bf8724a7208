PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test services test-services test-long test-images images pins gpu-check fuzz soak check format generate bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[all,dev]"
	touch $@

demo: install
	$(BIN)/tunery demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not services and not images" --numprocesses 2 --dist loadgroup

# What the slower suites test against. Each is installed once, outside the clone.
services:
	infra/vllm-on-cpu --install
	infra/seaweedfs --install
	infra/postgres --install
	infra/with-cluster --install
	infra/art-client --install
	infra/tinker-client --install
	infra/openenv --install
	infra/chromium

test-services: install services
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "services and not long" --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test-long: install services
	OMP_NUM_THREADS=1 $(BIN)/pytest -m long --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test-images: install services
	OMP_NUM_THREADS=1 $(BIN)/pytest -m images tests/images

fuzz: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --hypothesis-profile thorough --timeout 3600 tests/test_parsers.py tests/api/test_spec.py

soak: install
	$(BIN)/python -m benchmarks.soak

generate: install
	$(BIN)/python -m docs.generate
	$(BIN)/python -m tests.support.surface

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: install
	$(BIN)/python benchmarks/training_step.py
	$(BIN)/python -m benchmarks.families
	$(BIN)/python -m benchmarks.decoders
	$(BIN)/python -m benchmarks.starting
	$(BIN)/python -m benchmarks.training_pool
	$(BIN)/python -m benchmarks.learning
	$(BIN)/python -m benchmarks.asynchronous
	$(BIN)/python -m benchmarks.engine
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.many_keys
	$(BIN)/python -m benchmarks.neighbours
	$(BIN)/python -m benchmarks.audit
	$(BIN)/python -m benchmarks.dataset_check
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.ledger
	$(BIN)/python -m benchmarks.ledger_archive
	$(BIN)/python -m benchmarks.estimates

images:
	infra/build-images

pins: install
	PATH=$(CURDIR)/$(BIN):$$PATH infra/pin-requirements $(ARGS)

# It installs nothing, so that it runs on a machine with no network: in .venv if there is one, or else in $(PYTHON).
gpu-check:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)
