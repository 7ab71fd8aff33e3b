PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
CUDA_VENV ?= .venv-cuda
CUDA_TORCH := torch==2.14.1
NVCC := $(if $(shell command -v nvcc),,"cuda-toolkit[nvcc,cccl,crt,nvvm]==13.0.*")
IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist=loadfile --benchmark-disable
unexport PYTHONDONTWRITEBYTECODE  # the tests start hundreds of processes, which would each compile the package
TARGET_CHECKS := check-sm70 check-sm120 check-other-targets

.PHONY: bench gpu-check test test-slow test-targets test-cuda-build lint $(TARGET_CHECKS)

bench: $(READY)  # make bench ARGS="--format=int4 --benchmark-compare"
	$(BIN)/pytest $(ARGS)

# A GPU machine often has its own torch and no way to install. Its Python is then used, with the checkout as it is.
gpu-check:  # on a GPU, in under 8 minutes: its tests, a baseline of every kernel, and a sweep of the tilings
	@if test ! -e $(READY) && $(PYTHON) -c "import hypothesis, pydantic, pytest_benchmark, torch" 2>/dev/null; \
	then $(PYTHON) experiments/gpu_check.py; \
	else $(MAKE) --silent $(READY) && $(BIN)/python experiments/gpu_check.py; fi

test: $(READY)
	$(IN_PARALLEL) tests bench/test_*sharding.py -m "not slow and not cuda_build" $(ARGS)

test-slow: $(READY)
	.ci/install-llama
	.ci/install-ggml
	.ci/install-chromium
	$(IN_PARALLEL) tests -m "slow and not cuda_build" $(ARGS)

test-targets: $(READY)  # compiles and simulates the GPU kernels; needs no GPU
	OMP_NUM_THREADS=1 $(MAKE) --jobs=3 --output-sync $(TARGET_CHECKS)

check-sm70:  # of the slow cases that follow a kernel's tiles, one M for each target
	$(BIN)/pytest bench/test_triton.py -m sm70 -k "M8-tiles or not tiles" $(ARGS)

check-sm120:
	$(BIN)/pytest bench/test_triton.py -m sm120 -k "M64-tiles or not tiles" $(ARGS)

check-other-targets:
	$(BIN)/pytest bench/test_triton.py -m "sm80 or sm89 or sm90 or sm100 or gfx1201" --shape=mlp_down --batch=16 \
		-k "test_compiles or M5-" $(ARGS)

test-cuda-build: $(CUDA_VENV)/.installed  # a slice on torch's CUDA build, with its NVRTC and Triton; needs no GPU
	.ci/check-cuda-build $(CUDA_VENV)/bin/python

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# What a user gets: no extra, and the Triton and NVRTC that torch asks for. Extensions need ninja and nvcc.
$(CUDA_VENV)/.installed: pyproject.toml constraints.txt Makefile
	test -x $(CUDA_VENV)/bin/pip || $(PYTHON) -m venv $(CUDA_VENV)
	grep -vE '^(torch|triton|nvidia-cuda-.*)==' constraints.txt > $(CUDA_VENV)/constraints.txt
	$(CUDA_VENV)/bin/pip install --quiet --constraint $(CUDA_VENV)/constraints.txt $(CUDA_TORCH) --editable . \
		ninja $(NVCC)
	touch $@
