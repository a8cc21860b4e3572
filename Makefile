# Every target sets up .venv first, with the Python that PYTHON names.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable

NEEDED := $(shell cat .python-version)
IS_NEW_ENOUGH := import sys; sys.exit(sys.version_info < tuple(map(int, "$(NEEDED)".split("."))))
too_old = $(shell $(1) -c '$(IS_NEW_ENOUGH)' 2>/dev/null || echo yes)

ifeq ($(wildcard $(BIN)/python),)
  ifneq ($(call too_old,$(PYTHON)),)
    $(error tramlab needs Python $(NEEDED) or newer, which $(PYTHON) is not. Try: make PYTHON=python$(NEEDED))
  endif
else ifneq ($(call too_old,$(BIN)/python),)
  $(error tramlab needs Python $(NEEDED) or newer, and .venv holds an older one. Remove .venv)
endif

.PHONY: run test test-slow lint docs lock peers record compare results

run: .venv/installed
	$(BIN)/tramlab run $(MISSION)

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/benchmarks -m "not slow"
	$(BIN)/pytest tests/benchmarks --tramlab-counts-only --benchmark-columns=min,median --benchmark-sort=name

test-slow: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal --ignore tests/benchmarks -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python .ci/api_reference.py > docs/api.md
	rm -rf out/pages-source && mkdir -p out/pages-source
	cp -r README.md CHANGELOG.md docs results missions out/pages-source
	$(BIN)/mkdocs build

lock: | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --upgrade --prerelease disallow --quiet \
		--no-annotate --custom-compile-command "make lock" --output-file constraints.txt
	$(BIN)/python .ci/raise_lower_bounds.py

peers: .venv/installed-ngboost
	$(BIN)/tramlab benchmark peers

record: .venv/installed-dev
	$(BIN)/pytest tests/benchmarks --tramlab-record

compare: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" .ci/compare-revisions $(or $(BASE),HEAD~1) $(or $(NEW),HEAD)

results: .venv/installed-ngboost
	PATH="$(CURDIR)/$(BIN):$$PATH" results/regenerate

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	touch $@ .venv/installed

# NGBoost runs on Python 3.15 but does not declare it, so it cannot be one of the extras.
.venv/installed-ngboost: .venv/installed-dev
	$(BIN)/pip install --quiet --ignore-requires-python --constraint constraints.txt ngboost==0.7.1
	touch $@
