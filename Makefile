PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-services test-long fuzz soak check format generate bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[all,dev]"
	touch $@

demo: install
	$(BIN)/tunery demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not services" --numprocesses 2 --dist loadfile

test-services: install
	infra/vllm-on-cpu --install
	infra/seaweedfs --install
	infra/postgres --install
	infra/with-cluster --install
	infra/art-client --install
	infra/chromium
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "services and not long" --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-long: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m long --numprocesses 2

fuzz: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --hypothesis-profile thorough --timeout 3600 tests/test_parsers.py tests/api/test_spec.py

soak: install
	$(BIN)/python -m benchmarks.soak

generate: install
	$(BIN)/python docs/generate.py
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
	$(BIN)/python -m benchmarks.learning
	$(BIN)/python -m benchmarks.engine
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.audit
	$(BIN)/python -m benchmarks.dataset_check
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.ledger
	$(BIN)/python -m benchmarks.estimates
