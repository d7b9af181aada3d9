PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint bench bench-gpu

demo: .venv/examples.installed
	$(BIN)/fedloom run examples/digits.yaml --overwrite

test: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist worksteal

# Uses the Python at hand and installs nothing from the network.
test-gpu:
	PYTHON=$(PYTHON) tests/gpu/run

bench: .venv/dev.installed
	$(BIN)/python benchmarks/speed/run.py

bench-gpu: .venv/dev.installed
	$(BIN)/python benchmarks/speed/run.py many --device cuda --only fedloom,loop,pfl --save benchmarks/speed/.work/gpu.json

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/typecheck
	.ci/protos --check

.venv/%.installed: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
