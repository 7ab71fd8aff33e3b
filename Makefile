PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: bench test test-slow test-targets lint

bench: $(READY)  # make bench ARGS="--format=int4 --benchmark-compare"
	$(BIN)/pytest $(ARGS)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests bench/test_sharding.py -m "not slow" \
		-n 2 --dist=loadfile --benchmark-disable $(ARGS)

test-slow: $(READY)
	.ci/install-llama
	$(BIN)/pytest tests -m slow $(ARGS)

test-targets: $(READY)  # compiles and interprets the GPU kernels; needs no GPU
	$(BIN)/pytest bench/test_triton.py -m "sm70 or sm120" $(ARGS)
	$(BIN)/pytest bench/test_triton.py -m "sm80 or sm89 or sm90 or sm100 or gfx1201" --shape=mlp_down --batch=16 \
		-k "test_compiles or M5-" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
