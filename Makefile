PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEVICE ?= cpu
NATIVE := $(wildcard torchcal/_kernels/native/*.[ch])

# Byte-compiling every dependency takes longer than installing it, so modules are compiled as they are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench gpu-check

demo: $(VENV)/.examples
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) -O2 -Wall -Wextra -Werror -fPIC -shared -o /dev/null $(filter %.c,$(NATIVE)) \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks --device $(DEVICE) $(if $(AGAINST),--against $(AGAINST)) $(SUITES)

# Installs nothing: it runs on whatever torch, Triton and pytest $(PYTHON) has.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra. torch comes first, so that no other package chooses its version.
$(VENV)/.examples $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml setup.py constraints.txt $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt torch
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[$*]"
	touch $@
