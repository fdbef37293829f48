PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
# The oldest of each major version that torch's wheels bring.
OLDEST_NVRTC := "nvidia-cuda-nvrtc==13.0.*; sys_platform == 'linux'" \
	"nvidia-cuda-nvrtc-cu12==12.6.*; sys_platform == 'linux'"

# A file name reaches the demo through the environment, so neither make nor the shell reads it.
unexport TEXT
export DEMO_TEXT := $(value TEXT)

# Python compiles the modules that it imports, once. pip would compile ten times as many.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint gpu-check

demo: .venv/.installed
	$(BIN)/python examples/demo.py --text="$$DEMO_TEXT"

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $$(find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# It installs nothing, so it takes whichever Python is there.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m tests.gpu_check

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==$(TORCH)
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]' $(OLDEST_NVRTC)
	$(BIN)/pip install --quiet --no-compile --no-deps timm  # its torchvision needs a CUDA torch
	touch $@
