PYTHON ?= python3
CONSTRAINTS ?= .ci/constraints.txt
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint $(CONSTRAINTS)
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal

# A file name reaches the demo through the environment, so neither make nor the shell reads it.
unexport TEXT
export DEMO_TEXT := $(value TEXT)

# Python compiles the modules that it imports, once. pip would compile ten times as many.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint gpu-check

demo: .venv/.installed
	$(BIN)/python examples/demo.py --text="$$DEMO_TEXT"

quick: .venv/.installed-dev
	$(PYTEST) @tests/quick.txt

test: .venv/.installed-dev
	$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $$(find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# It installs nothing, so it takes whichever Python is there.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m tests.gpu_check

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps timm  # its torchvision needs a CUDA torch
	touch $@
