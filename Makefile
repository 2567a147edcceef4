PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu-check

demo: .venv/.base
	$(BIN)/cascade-dask demo

# Python compiles only the modules that are used, which is much quicker than pip compiling all of them.
unexport PYTHONDONTWRITEBYTECODE

test: lint
	$(BIN)/pytest -n 2 --dist loadfile --durations 15

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m compileall -q cascade_dask
	$(BIN)/python -m benchmarks $(ONLY)

gpu-check: .venv/.test .venv/.bench
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no CUDA device')"
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks gpu gpu_ssd

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -e ".[test]"
	touch $@

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[$*]"
	touch $@
