PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: bench test test-slow lint

bench: $(READY)  # make bench ARGS="--format=int4 --benchmark-compare"
	$(BIN)/pytest $(ARGS)

test: $(READY)
	$(BIN)/pytest tests bench/test_sharding.py -m "not slow" $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest tests -m slow $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
