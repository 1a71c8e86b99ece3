PYTHON ?= python3
CHAPTERS ?= $(sort $(wildcard book/*.ipynb))
WORKERS ?= 2
CUDA ?= cuda12
BENCHMARKS ?= matmul fft attention paged_attention

# One environment for each Python version and purpose, so that PYTHON=... never mixes them.
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
MAIN := .venv/main-$(VERSION)
TPU := .venv/tpu-$(VERSION)
GPU := .venv/gpu-$(VERSION)
BENCH := .venv/bench-$(VERSION)
PYTEST_WITH_CHAPTERS := -m pytest -n $(WORKERS) --dist loadscope --nbval-current-env

.PHONY: book test notebooks stamp lint test-install test-tpu-compile test-gpu has-gpu bench \
	environment clean

book: $(MAIN)/ready
	$(MAIN)/bin/jupyter-book build . --all --warningiserror --keep-going --quiet
	@echo "Open file://$(CURDIR)/_build/html/index.html"

test: $(MAIN)/ready
	$(MAIN)/bin/python $(PYTEST_WITH_CHAPTERS) \
		$$($(MAIN)/bin/python -m scripts.chapters nbval-flag) $(CHAPTERS) tests

notebooks: $(MAIN)/ready
	$(MAIN)/bin/python -m scripts.chapters execute $(CHAPTERS)

stamp: $(MAIN)/ready
	$(MAIN)/bin/python -m scripts.stamp

lint: $(MAIN)/ready
	$(MAIN)/bin/ruff check .
	$(MAIN)/bin/ruff format --check .
	$(MAIN)/bin/mypy

test-install: $(MAIN)/ready
	$(MAIN)/bin/python -m pytest tests/installation

# Without these variables, libtpu looks for a cloud metadata server.
test-tpu-compile: $(TPU)/ready
	JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-8 \
		TPU_WORKER_HOSTNAMES=localhost $(TPU)/bin/python -m pytest tests/tpu

# JAX would otherwise give most of the GPU's memory to the first process.
test-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
test-gpu: has-gpu $(GPU)/ready
	$(GPU)/bin/python -m pytest --platform=gpu tests/test_platform.py \
		tests/ops/attention/kernels/test_kernels.py
	$(GPU)/bin/python $(PYTEST_WITH_CHAPTERS) --nbval-lax $(CHAPTERS) tests

has-gpu:
	@nvidia-smi --list-gpus || { echo "make test-gpu needs an NVIDIA GPU, and found none."; exit 1; }

bench: $(BENCH)/ready
	for name in $(BENCHMARKS); do $(BENCH)/bin/python -m benchmarks.$$name || exit; done

environment: $(MAIN)/ready

clean:
	rm -rf _build .venv

$(MAIN)/ready: PACKAGES = --requirement requirements.txt
$(GPU)/ready: PACKAGES = --requirement requirements.txt 'jax[$(CUDA)]'
$(TPU)/ready: PACKAGES = --editable . pytest 'jax[tpu]'
$(BENCH)/ready: PACKAGES = --editable '.[notebook]' jaxdecomp torch

.venv/%/ready: requirements.txt jax-versions.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"Shardwise needs Python 3.11 or later. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint jax-versions.txt $(PACKAGES)
	touch $@
