PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2

BIN := $(VENV)/bin
READY := $(VENV)/.ready
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

.PHONY: demo environment test lint bench kernels

demo: $(READY)
	$(BIN)/cumulantnet selfcheck
	$(BIN)/cumulantnet render --order 2 --input-order 4 --out out/diagrams
	$(BIN)/cumulantnet generate --truncation 2 --input-order 4 --backend torch --out out/kernel.py
	$(BIN)/cumulantnet train digits --input-order 4 --rank 20 --steps 600 --lr 1e-2 --out out/digits.safetensors

environment: $(READY)

test: $(READY)
	$(ONE_THREAD) $(BIN)/pytest -n $(WORKERS) $(PYTEST_ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(READY)
	$(ONE_THREAD) $(BIN)/python -m benchmarks.speed --only "$(ONLY)"
	$(ONE_THREAD) $(BIN)/python -m benchmarks.depth --only "$(ONLY)"
	$(ONE_THREAD) $(BIN)/python -m benchmarks.cold_start --only "$(ONLY)"

kernels: $(READY)
	$(BIN)/python -m cumulantnet.codegen.shipped

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
