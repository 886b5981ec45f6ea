PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV := .venv
FIREDRAKE := $(CURDIR)/.venv-firedrake
MICROMAMBA ?= micromamba
BAYESFLOW := .venv-bayesflow
SAMPLERS := .venv-samplers
SITE_PACKAGES := lib/python$(PYTHON_VERSION)/site-packages
ONE_THREAD := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
# Firedrake compiles kernels with the environment's tools, and torch must find the
# environment's C++ library before the system's older one.
IN_FIREDRAKE := PATH="$(FIREDRAKE)/bin:$$PATH" OMPI_CC=gcc $(ONE_THREAD) \
	LD_PRELOAD="$(FIREDRAKE)/lib/libstdc++.so.6"

.PHONY: demo test lint docs test-analyses test-wheel test-distributed test-firedrake \
	firedrake-env firedrake-run bayesflow-env samplers-env benchmark-tables

demo: $(VENV)/ready
	$(VENV)/bin/sbi-cfmtr demo

# Without cached bytecode, every process that a test starts compiles the package again.
test: $(VENV)/ready
	$(ONE_THREAD) PYTHONDONTWRITEBYTECODE= $(VENV)/bin/pytest -n 2 --dist worksteal

test-analyses: $(VENV)/ready
	$(ONE_THREAD) $(VENV)/bin/pytest -n 2 --dist worksteal -m analysis tests

test-distributed: $(VENV)/ready
	$(ONE_THREAD) $(VENV)/bin/pytest -m distributed tests

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# With ruff on the path, the generator wraps long signatures.
docs: $(VENV)/ready
	PATH="$(CURDIR)/$(VENV)/bin:$$PATH" zensical build --strict --clean

benchmark-tables: $(VENV)/ready
	$(VENV)/bin/python examples/benchmarks/result_tables.py

test-wheel: $(VENV)/ready
	$(ONE_THREAD) .ci/test-wheel $(VENV)/bin/python

$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -c constraints.txt -e '.[docs,test]'
	touch $@

firedrake-env: $(FIREDRAKE)/ready

test-firedrake: $(FIREDRAKE)/ready
	$(IN_FIREDRAKE) python -m pytest -m firedrake tests/test_firedrake.py

# For example: make firedrake-run SCRIPT="examples/darcy.py --backend firedrake"
firedrake-run: $(FIREDRAKE)/ready
	$(IN_FIREDRAKE) python $(SCRIPT)

$(FIREDRAKE)/built:
	@command -v $(MICROMAMBA) >/dev/null || \
		{ echo "Firedrake's environment needs micromamba: https://mamba.readthedocs.io"; exit 1; }
	rm -rf "$(FIREDRAKE)"
	$(MICROMAMBA) create -q -y -p "$(FIREDRAKE)" -c conda-forge python=$(PYTHON_VERSION) pip \
		'petsc=3.26.0=real*' petsc4py=3.26.0 mpi4py h5py \
		c-compiler cxx-compiler fortran-compiler pkg-config
	$(MICROMAMBA) run -p "$(FIREDRAKE)" pip install -q Cython firedrake-rtree libsupermesh \
		petsctools pkgconfig pybind11 rtree hatchling setuptools
	$(MICROMAMBA) run -p "$(FIREDRAKE)" pip install -q --no-build-isolation firedrake==2026.10.0
	touch "$@"

$(FIREDRAKE)/ready: $(FIREDRAKE)/built pyproject.toml constraints.txt
	"$(FIREDRAKE)/bin/pip" install -q $$(grep '^torch==' constraints.txt) pytest -e '.[cluster]'
	touch "$@"

# The peers that the benchmarks call, apart from our own dependencies. BayesFlow refuses Python 3.14.
bayesflow-env:
	$(MICROMAMBA) create -q -y -p "$(CURDIR)/$(BAYESFLOW)" -c conda-forge python=3.13 pip
	$(BAYESFLOW)/bin/pip install -q bayesflow==2.1.0 jax==0.12.2 blackjax==1.7.1 optax

# The samplers that `known_likelihood.py` compares. pocoMC needs torch, so the .pth file puts our own
# environment last on the import path, instead of installing its gigabytes again.
samplers-env: $(VENV)/ready
	$(PYTHON) -m venv --clear $(SAMPLERS)
	echo "$(CURDIR)/$(VENV)/$(SITE_PACKAGES)" > $(SAMPLERS)/$(SITE_PACKAGES)/base.pth
	$(SAMPLERS)/bin/pip install -q -c constraints.txt nautilus-sampler==1.0.6 pocomc==1.2.6 \
		pyvbmc==1.5.0 numpyro==0.23.0 jax==0.12.2
