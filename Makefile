PYTHON ?= python3
VENV ?= .venv
CUDA ?= 12
BIN = $(VENV)/bin

# Each job and worker is a new process, and starts sooner from compiled files.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-exhaustive test-cluster test-gpu lint docs benchmark

run: $(VENV)/installed
	@$(BIN)/sgdlimit run --rerun-incomplete

test: $(VENV)/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not exhaustive" $(PYTEST_ARGS)

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not cluster and not exhaustive" $(PYTEST_ARGS)

test-exhaustive: $(VENV)/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m exhaustive $(PYTEST_ARGS)

test-cluster: $(VENV)/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m cluster $(PYTEST_ARGS)

test-gpu: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet --editable ".[cuda$(CUDA)]"
	$(BIN)/python -c "from sgdlimit.kernels import gpu; print('GPUs:', *gpu.visible_devices())"
	$(BIN)/pytest tests/engines/test_cuda.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/snakemake --lint

docs: $(VENV)/installed-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs docs/_build
	@echo "The manual is docs/_build/index.html."

benchmark: $(VENV)/installed
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/vectors.py
	$(BIN)/python benchmarks/theory.py
	$(BIN)/python benchmarks/closed_forms.py
	$(BIN)/python benchmarks/wide.py

$(VENV)/installed: envs/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement envs/requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed envs/requirements-dev.txt
	$(BIN)/python -m pip install --quiet --requirement envs/requirements-dev.txt
	@touch $@

$(VENV)/installed-docs: $(VENV)/installed envs/requirements-docs.txt
	$(BIN)/python -m pip install --quiet --requirement envs/requirements-docs.txt
	@touch $@
