PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
RELEASE ?= out/release-5fb2171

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
	$(BIN)/mypy

bench: $(READY) $(RELEASE)
	$(ONE_THREAD) $(BIN)/python -m benchmarks.speed --release $(RELEASE) --only "$(ONLY)"
	$(ONE_THREAD) $(BIN)/python -m benchmarks.depth --release $(RELEASE) --only "$(ONLY)"
	$(ONE_THREAD) $(BIN)/python -m benchmarks.cold_start --release $(RELEASE) --only "$(ONLY)"

kernels: $(READY)
	$(BIN)/python -m cumulantnet.codegen.shipped

out/release-%:
	mkdir -p $@.part
	git archive --output $@.tar $*
	tar -xf $@.tar -C $@.part
	rm $@.tar
	mv $@.part $@

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
