PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := db engine kernels reference runners

# The CUDA extra that fits this machine, or nothing without an NVIDIA driver.
# CUDA 13 needs driver 580 and dropped the cards before sm_75.
CUDA_EXTRA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F', ' '/^[0-9]/ { seen = 1; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old = 1 } END { if (seen) print (old ? "cuda12" : "cuda13") }')

.PHONY: run test test-quick lint docs shaders supported

run: $(VENV)/.run
	$(BIN)/gate run $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m compileall -q gate $(PACKAGES)
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-quick: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy docs/generate.py
	rm -rf build/layout && mkdir -p build/layout  # import-linter needs the packages as they are installed
	cp -r gate pyproject.toml build/layout && cp -r $(PACKAGES) build/layout/gate
	cd build/layout && $(abspath $(BIN))/lint-imports --no-cache --no-logo

# Rewrites the generated part of each page in docs/reference.
docs: $(VENV)/.dev
	$(BIN)/python docs/generate.py

# Rebuilds the bundled SPIR-V from its GLSL. Only this target needs glslc.
shaders: $(VENV)/.dev
	$(BIN)/python -m gate.kernels.vulkan.build $(or $(wildcard $(CURDIR)/.rigs/shaderc/bin/glslc),glslc)

# Rewrites SUPPORTED_GPUS.md from the smoke runs and compile checks in results/.
supported: $(VENV)/.run
	mkdir -p build && rm -f build/results.db*
	$(BIN)/gate import results/*-smoke.json results/*-compile.json --db build/results.db
	$(BIN)/gate supported --db build/results.db

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(CUDA_EXTRA),[$(CUDA_EXTRA)])"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev,server,$(or $(CUDA_EXTRA),nvrtc)]"
	touch $@
