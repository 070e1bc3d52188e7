PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= .venv-lowest
DEVICE ?= cpu
WORKERS ?= 2
PYTEST = $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal
NATIVE := $(wildcard torchcal/_kernels/native/*.[ch])

# Byte-compiling every dependency takes longer than installing it, so modules are compiled as they are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lowest studies lint docs bench dist gpu-check

demo: $(VENV)/.examples
	$(BIN)/python examples/demo.py

quick: $(VENV)/.dev
	$(PYTEST) -m "not slow and not study"

test: $(VENV)/.dev
	$(PYTEST)

# The quick tests, with each declared lower bound as the version. torch's is a CUDA build of several GB.
lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	grep -oE '"[a-z0-9-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | grep -v setuptools | sed 's/>=/==/' | sort -ut= -k1,1 > $(LOWEST)/bounds.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) -c $(LOWEST)/bounds.txt -e ".[dev]"
	$(LOWEST)/bin/python -m pytest -n $(WORKERS) --dist worksteal -m "not slow and not study"

studies: $(VENV)/.dev
	$(PYTEST) -m study -rfEP tests/studies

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

# The wheel is built from the source package. auditwheel tags it with the oldest glibc that it runs on, and
# fails if it needs any other library.
dist: $(VENV)/.dist
	rm -rf out/dist out/built
	$(BIN)/python -m build --outdir out/built
	$(BIN)/auditwheel repair --patcher none --wheel-dir out/dist out/built/*.whl
	mv out/built/*.tar.gz out/dist

# Installs nothing: it runs on whatever torch, Triton and pytest $(PYTHON) has.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch comes first, so that no other package chooses its version.
$(VENV)/.torch: constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt torch
	touch $@

$(VENV)/.dist: constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt build auditwheel
	touch $@

# One stamp for each extra.
$(VENV)/.examples $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml setup.py constraints.txt $(NATIVE) $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[$*]"
	touch $@
