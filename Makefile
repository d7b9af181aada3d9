ifeq ($(OS),Windows_NT)
$(error fedloom needs Linux or macOS. On Windows, run `wsl --install` once, and then run make inside WSL)
endif

PYTHON ?= python3
IS_RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
BIN := .venv/bin
# A strict editable install links each source file into its place in the package, so that editors and mypy can follow
# imports into master/, worker/, protos/ and launch/. It is made again when a file is added or removed.
EDITABLE := $(BIN)/pip install --quiet --config-settings editable_mode=strict
LINKS := build/linked

.PHONY: venv install demo test test-gpu lint bench bench-gpu

install: .venv/dev.installed $(LINKS)

demo: .venv/examples.installed $(LINKS)
	$(BIN)/fedloom run examples/digits.yaml --overwrite

# Four processes even on two cores, since many tests wait for a timeout or for another process.
test: .venv/dev.installed $(LINKS)
	$(BIN)/pytest -n 4 --dist worksteal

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

# Takes the first Python that is recent enough, since a Mac's own is 3.9.
venv:
	@for python in "$(PYTHON)" python3.14 python3.13 python3.12 python3.11; do \
		if "$$python" $(IS_RECENT) 2>/dev/null; then exec "$$python" -m venv --clear .venv; fi; \
	done; \
	echo "fedloom needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) --version 2>&1)." >&2; \
	echo "Install a newer one (on a Mac: brew install python@3.12) and run make again, or name one with PYTHON=PATH." >&2; \
	exit 1

.venv/%.installed: setup.cfg
	@test -x $(BIN)/pip && $(BIN)/python $(IS_RECENT) || $(MAKE) --no-print-directory venv
	$(EDITABLE) --editable '.[$*]'
	touch $@

$(LINKS): $(shell find src/fedloom master worker protos launch -type d -not -name __pycache__)
	$(EDITABLE) --no-deps --editable .
	touch $@
