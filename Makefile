PYTHON ?= python3
CHAPTERS ?= $(sort $(wildcard book/*.ipynb))
WORKERS ?= 2
JAX :=
FULL :=
NEWEST_JAX := 0.12.2
CUDA ?= cuda12
BENCHMARKS ?= compile_time jit_compile_time matmul fft spectral stencil attention attention_short \
	attention_packed paged_attention costs suggest_rule

# One environment for each purpose, Python and JAX, so that PYTHON=... and JAX=... never mix them.
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
VERSION := $(VERSION)$(if $(JAX),-jax-$(JAX))
MAIN := .venv/main-$(VERSION)
PACKAGE := .venv/package-$(VERSION)
TPU := .venv/tpu-$(VERSION)
GPU := .venv/gpu-$(VERSION)
GPU_COMPILE := .venv/gpu-compile-$(VERSION)
BENCH := .venv/bench-$(VERSION)

# A chapter's cells must stay on one worker. The package's tests can be shared out more evenly.
CHAPTER_TESTS = -m pytest -n $(WORKERS) --dist loadscope --nbval-current-env $(CHAPTERS) \
	tests/with_flax
PACKAGE_TESTS = -m pytest -n $(WORKERS) --dist worksteal --ignore tests/with_flax $(FULL)
# The engine, and the tests of what differs between versions of JAX.
ENGINE := tests/partitioning tests/test_compat.py tests/test_platform.py tests/test_errors_page.py \
	tests/analysis/explain

.PHONY: book wheel test test-full test-chapters test-package test-engine notebooks stamp lint \
	test-install test-site test-tpu-compile test-gpu-compile test-gpu has-gpu bench environment clean

# Welcome links the wheel, and that makes Sphinx copy it into the site.
book: wheel
	$(MAIN)/bin/jupyter-book build . --all --warningiserror --keep-going --quiet
	@echo "Open file://$(CURDIR)/_build/html/index.html"

wheel: $(MAIN)/ready
	$(MAIN)/bin/hatchling build --target wheel --directory dist

test: test-chapters test-package

test-full:
	$(MAKE) test FULL=--full

test-chapters: $(MAIN)/ready
	$(MAIN)/bin/python $(CHAPTER_TESTS) $$($(MAIN)/bin/python -m scripts.chapters nbval-flag)

# In an environment without Flax, which lags behind JAX.
test-package: $(PACKAGE)/ready
	$(PACKAGE)/bin/python $(PACKAGE_TESTS) tests

test-engine: $(PACKAGE)/ready
	$(PACKAGE)/bin/python $(PACKAGE_TESTS) $(ENGINE)

notebooks: $(MAIN)/ready
	$(MAIN)/bin/python -m scripts.chapters execute $(CHAPTERS)

stamp: $(MAIN)/ready
	$(MAIN)/bin/python -m scripts.stamp

lint: $(MAIN)/ready
	$(MAIN)/bin/ruff check .
	$(MAIN)/bin/ruff format --check .
	$(MAIN)/bin/mypy

test-install: book
	$(MAIN)/bin/python -m pytest -n $(WORKERS) --dist worksteal tests/installation

test-site: book
	$(MAIN)/bin/python -m pytest -n $(WORKERS) tests/site

# Without these variables, libtpu looks for a cloud metadata server.
test-tpu-compile: $(TPU)/ready
	JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-8 \
		TPU_WORKER_HOSTNAMES=localhost $(TPU)/bin/python -m pytest --full --optimize --libtpu tests/tpu

# Without the second variable, JAX's plugin insists on libraries that only running needs.
test-gpu-compile: $(GPU_COMPILE)/ready
	JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 \
		$(GPU_COMPILE)/bin/python -m pytest --optimize tests/gpu

# JAX would otherwise give most of the GPU's memory to the first process.
test-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
test-gpu: has-gpu $(GPU)/ready
	$(GPU)/bin/python -m pytest --full --platform=gpu tests/test_platform.py \
		tests/ops/attention/kernels
	$(GPU)/bin/python $(CHAPTER_TESTS) --nbval-lax
	$(GPU)/bin/python $(PACKAGE_TESTS) tests

has-gpu:
	@nvidia-smi --list-gpus || { echo "make test-gpu needs an NVIDIA GPU, and found none."; exit 1; }

bench: $(BENCH)/ready
	for name in $(BENCHMARKS); do $(BENCH)/bin/python -m benchmarks.$$name || exit; done

environment: $(MAIN)/ready

clean:
	rm -rf _build dist .venv

# Other people's kernels, for tests/libraries. The notebook extra has jax-finufft.
LIBRARIES := diffrax lineax klujax
PIN = $(if $(JAX),'jax==$(JAX)',--constraint jax-versions.txt)
$(MAIN)/ready: PACKAGES = --requirement requirements.txt
$(PACKAGE)/ready: PACKAGES = --editable '.[notebook]' pytest pytest-xdist hypothesis nbformat \
	$(LIBRARIES)
$(PACKAGE)/ready: PIN = --upgrade '$(if $(JAX),jax==$(JAX),jax<=$(NEWEST_JAX))'
$(PACKAGE)/ready: Makefile
$(GPU)/ready: PACKAGES = --requirement requirements.txt 'jax[$(CUDA)]' $(LIBRARIES)
$(TPU)/ready: PACKAGES = --editable . pytest 'jax[tpu]'
# This extra is jax-cuda12-plugin and jax-cuda12-pjrt at JAX's own version, with no CUDA libraries.
$(GPU_COMPILE)/ready: PACKAGES = --editable . pytest 'jax[cuda12-local]' nvidia-cuda-nvcc-cu12 \
	nvidia-cuda-runtime-cu12
$(BENCH)/ready: PACKAGES = --editable '.[notebook]' jaxdecomp torch

.venv/%/ready: requirements.txt jax-versions.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"Shardwise needs Python 3.11 or later. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PIN) $(PACKAGES)
	touch $@
