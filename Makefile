PYTHON ?= python3
BIN := .venv/bin
# A strict editable install links each source file into its place in the package, so that editors and mypy can follow
# imports into master/, worker/, protos/ and launch/. It is made again when a file is added or removed.
EDITABLE := $(BIN)/pip install --quiet --config-settings editable_mode=strict
LINKS := build/linked

.PHONY: install demo test test-gpu lint bench bench-gpu

install: .venv/dev.installed $(LINKS)

demo: .venv/examples.installed $(LINKS)
	$(BIN)/fedloom run examples/digits.yaml --overwrite

test: .venv/dev.installed $(LINKS)
	$(BIN)/pytest -n 2 --dist worksteal

# Uses the Python at hand and installs nothing from the network.
test-gpu:
	PYTHON=$(PYTHON) tests/gpu/run

bench: .venv/dev.installed $(LINKS)
	$(BIN)/python benchmarks/speed/run.py

bench-gpu: .venv/dev.installed $(LINKS)
	$(BIN)/python benchmarks/speed/run.py many --device cuda --only fedloom,loop,pfl --save benchmarks/speed/.work/gpu.json

lint: .venv/dev.installed $(LINKS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package fedloom
	.ci/protos --check

.venv/%.installed: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(EDITABLE) --editable '.[$*]'
	touch $@

$(LINKS): $(shell find src/fedloom master worker protos launch -type d -not -name __pycache__)
	$(EDITABLE) --no-deps --editable .
	touch $@
