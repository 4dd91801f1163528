PYTHON_VERSION := $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
VENV_PYTHON := $(BIN)/python$(PYTHON_VERSION)
CREATED := $(VENV)/.python-$(PYTHON_VERSION)
SHARED ?= ../shared
CASES ?=
SUITES ?= inputs
ROWS ?=
TESTS ?=

.PHONY: demo test lint cases suites bench race ising path

demo: $(VENV)/.installed
	$(BIN)/pgm run specs/outliers.yaml

test: $(VENV)/.installed-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 $(TESTS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

cases: $(VENV)/.installed-test
	$(BIN)/python $(SHARED)/cases/run --pgm $(BIN)/pgm $(CASES)

suites: $(VENV)/.installed-test
	$(BIN)/python $(SHARED)/cases/run --pgm $(BIN)/pgm --root $(SHARED)/suites $(SUITES)

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/commands.py $(ROWS)

# Needs the peers' environment, which $(SHARED)/peers/install creates, to be active.
RACE = python $(SHARED)/peers/race.py --pgm $(BIN)/pgm --seed $(SEED) --json $@ --skip-warm-above 30
SEED ?= 5

race: $(addprefix results/race/,long-1.json short-1.json long-0.1.json long-10.json)
	$(BIN)/python benchmarks/race.py results/race docs/images/race.png

results/race/long-0.1.json: LIMIT := --limit 40 --skip-warm-above 0

# The slow workloads run only the fastest peer at scale 1. Logistic and gp would take it ten minutes or more.
results/race/long-10.json: | $(VENV)/.installed
	mkdir -p $(@D)
	$(RACE) --long --scale 10 --skip-warm-above 0 --limit 60 \
		--workloads outliers_small schools xy_errors_marginal curve
	$(RACE) --long --scale 10 --skip-warm-above 0 --limit 300 --peers nutpie \
		--workloads outliers_large xy_errors_latent multilevel poisson_groups poisson_groups_zerosum

results/race/long-%.json: | $(VENV)/.installed
	mkdir -p $(@D)
	$(RACE) --long --scale $* $(LIMIT)

results/race/short-1.json: | $(VENV)/.installed
	mkdir -p $(@D)
	$(RACE) --workloads outliers_small schools xy_errors_latent xy_errors_marginal multilevel curve

TEMPERATURES := 1.6 1.8 2.0 2.1 2.2 2.27 2.35 2.45 2.6 2.9 3.3

ising: results/ising.png

results/ising.png: specs/plot_ising.py $(TEMPERATURES:%=results/ising-%/done)
	$(BIN)/python $< $@ $(TEMPERATURES:%=results/ising-%)

results/ising-%/done: specs/ising.yaml | $(VENV)/.installed
	$(BIN)/pgm run $< --set temperature=$* --no-plots --out $(@D)

PENALTIES := 0.3 1 2 4 8 15 30 60 120 250 500
PATH_FITS := $(PENALTIES:%=results/ridge-%) $(PENALTIES:%=results/lasso-%)

path: results/path.png

results/path.png: specs/fits/plot_path.py $(PATH_FITS:%=%/done)
	$(BIN)/python $< $@ $(PATH_FITS)

results/ridge-%/done: specs/fits/ridge.yaml data/predictors.csv | $(VENV)/.installed
	$(BIN)/pgm fit $< --set penalty=$* --out $(@D)

results/lasso-%/done: specs/fits/lasso.yaml data/predictors.csv | $(VENV)/.installed
	$(BIN)/pgm fit $< --set penalty=$* --out $(@D)

# linmix has flat priors, and the examples in specs/fits are not sampled.
CALIBRATED := $(filter-out linmix,$(basename $(notdir $(wildcard specs/*.yaml))))

.PHONY: calibrate
calibrate: $(CALIBRATED:%=results/%-calibration/done)

# The spec's prior allows temperatures at which no reading would ever be selected.
results/rooms-selected-calibration/done: NARROWED := --set 'mu=uniform(-2, 20)'

results/%-calibration/done: specs/%.yaml | $(VENV)/.installed
	$(BIN)/pgm calibrate $< $(NARROWED) --out $(@D)

# Each candidate is run, since a version manager's shim may exist with no interpreter behind it.
CANDIDATES = python$(PYTHON_VERSION) python3 "$$(uv python find $(PYTHON_VERSION))" \
	"$$(PYENV_VERSION=$(PYTHON_VERSION) pyenv which python)"
PYTHON ?= $(shell exec 2>/dev/null; for python in $(CANDIDATES); do \
	"$$python" -V | grep -qF ' $(PYTHON_VERSION).' && echo "$$python" && break; done)
NO_PYTHON = pgm needs Python $(PYTHON_VERSION): install it with `uv python install $(PYTHON_VERSION)` or your \
	package manager, or pass PYTHON=/path/to/python$(PYTHON_VERSION)

# A .venv that another Python version created is replaced. A directory passed as VENV is never cleared.
$(CREATED):
	"$(or $(PYTHON),$(error $(NO_PYTHON)))" -m venv $(if $(filter .venv,$(VENV)),--clear) $(VENV)
	@test -x $(VENV_PYTHON) || { echo '$(NO_PYTHON)' >&2; exit 2; }
	touch $@

$(VENV)/.installed: pyproject.toml $(CREATED)
	$(VENV_PYTHON) -m pip install --quiet --editable .
	$(VENV_PYTHON) -m compileall -q pgmcli
	touch $@

$(VENV)/.installed-%: pyproject.toml $(CREATED)
	$(VENV_PYTHON) -m pip install --quiet --editable '.[$*]'
	touch $@
