VERSION := $(shell cat .python-version)
BIN = .venv/bin
MAIN = .venv/installed-$(VERSION)
TORCHFORCE_BIN = .envs/torchforce/bin
TORCHFORCE = .envs/torchforce/installed-$(VERSION)

.PHONY: install demo lint test test-slow test-torchforce bench

install: $(MAIN)

demo: install
	$(BIN)/cgplugin build alanine-dipeptide -o demo --resume

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each test worker is a process with one thread.
ONE_THREAD = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENMM_CPU_THREADS=1
WORKERS = --numprocesses logical --maxprocesses 4

test: install
	$(ONE_THREAD) $(BIN)/pytest $(WORKERS) --dist worksteal -m 'not slow'

test-slow: install
	$(ONE_THREAD) $(BIN)/pytest $(WORKERS) --dist loadfile -m slow

# The import fails in a broken environment, where the tests would be skipped.
test-torchforce: $(TORCHFORCE)
	$(TORCHFORCE_BIN)/python -c 'import cgplugin.openmm; cgplugin.openmm.import_openmmtorch()'
	$(ONE_THREAD) $(TORCHFORCE_BIN)/pytest $(WORKERS) \
		tests/test_openmm*.py

# ONLY=TEXT selects the rows that contain TEXT. QUICK=1 runs a short check of the rows.
bench: install $(TORCHFORCE)
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/bench.py --only '$(ONLY)' \
		$(if $(QUICK),--quick --output work/bench-quick.json,--output work/bench.json)

$(MAIN): pyproject.toml
	$(CREATE_ENVIRONMENT)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# openmm-torch is compiled against older releases of torch and OpenMM than those in .venv.
$(TORCHFORCE): pyproject.toml
	$(CREATE_ENVIRONMENT)
	$(TORCHFORCE_BIN)/python -m pip install --quiet --no-compile --editable '.[torchforce,test]'
	touch $@

# Finding Python. Every candidate is run, because a pyenv shim can exist and fail.
# PYTHON=PATH adds a first candidate.
LOCAL_PREFIX = .envs/python-$(VERSION)
find_programs = $(wildcard $(foreach name,$(1),$(addsuffix /$(name),$(subst :, ,$(PATH)))))
CANDIDATES = $(PYTHON) $(call find_programs,python$(VERSION) python3) $(LOCAL_PREFIX)/bin/python
# $(call select_python,CANDIDATES,PREFIX): the first whose version starts with PREFIX.
select_python = $(shell for python in $(1); do \
	"$$python" -c 'import ensurepip, sys; sys.exit(not sys.version.startswith("$(2)"))' \
	2>/dev/null && echo "$$python" && break; done)

# Without that version, conda-forge or uv provides it in LOCAL_PREFIX.
CONDA = $(firstword $(call find_programs,micromamba mamba conda))
INSTALL_WITH_CONDA = $(CONDA) create --quiet --yes --override-channels --channel conda-forge \
	--prefix '$(CURDIR)/$(LOCAL_PREFIX)' python=$(VERSION)
ANY_PYTHON = $(or $(call select_python,$(CANDIDATES),3.),$(error \
	Python $(VERSION) was not found; install it, or pass its path as PYTHON=PATH))
INSTALL_WITH_UV = $(ANY_PYTHON) -m venv .envs/uv && .envs/uv/bin/pip install --quiet uv \
	&& .envs/uv/bin/uv venv --no-project --python $(VERSION) $(LOCAL_PREFIX)
INSTALL_PYTHON = rm -rf $(LOCAL_PREFIX) && $(if $(CONDA),$(INSTALL_WITH_CONDA),$(INSTALL_WITH_UV))

# An environment of the required version is kept, and one of another version is rebuilt.
CREATE_ENVIRONMENT = $(if $(call select_python,$(@D)/bin/python,$(VERSION).),,$(or \
	$(call select_python,$(CANDIDATES),$(VERSION).), \
	$(INSTALL_PYTHON) && $(LOCAL_PREFIX)/bin/python) -m venv --clear $(@D))
