# Each target installs what it needs into .venv first. Settings pass through the environment: HLOKILN_PORT=9000 make serve
PYTHON ?= python3
BIN := .venv/bin
FRAMEWORKS ?= build/frameworks
LIBRARIES ?= build/libraries
# These tests spend their time waiting for a browser or for new processes, so `make test` leaves them to `make test-slow`.
SLOW := tests/service/dashboard tests/service/api/test_server.py tests/service/cli \
	tests/hlokiln/adapters/jax/test_processes.py tests/emitters/cpu/test_guard_pages.py tests/emitters/cpu/test_attention.py \
	tests/emitters/gpu/test_matmul.py tests/emitters/gpu/test_attention.py

.PHONY: bench serve test test-slow test-faults test-drills test-frameworks test-libraries lint openapi redis-server

serve: .venv/.installed
	$(BIN)/hlokiln serve

test: redis-server .venv/.installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile $(addprefix --ignore=,$(SLOW))

test-slow: redis-server .venv/.installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile $(SLOW)

# TensorFlow and PyTorch take gigabytes, so they have an environment of their own.
test-frameworks: $(FRAMEWORKS)/.installed
	$(FRAMEWORKS)/bin/pytest -q -n auto --maxprocesses 3 --dist loadfile tests/frameworks/test_*.py tests/frameworks/*/test_*.py

$(FRAMEWORKS)/.installed: pyproject.toml tests/frameworks/requirements.txt
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/python -m pip install -q --no-compile -e '.[jax,torch]' -r tests/frameworks/requirements.txt
	@touch $@

# The libraries that are built on JAX lag behind its releases, so they too have an environment of their own.
test-libraries: $(LIBRARIES)/.installed
	$(LIBRARIES)/bin/pytest -q -n auto --maxprocesses 3 tests/libraries/test_*.py

$(LIBRARIES)/.installed: pyproject.toml tests/libraries/requirements.txt
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/python -m pip install -q -e '.[jax]' -r tests/libraries/requirements.txt
	@touch $@

test-faults: redis-server .venv/.installed-dev
	$(BIN)/pytest -q -n 2 tests/service/faults

# These take fleets through every kind of failover, an upgrade from the first release, and a change of keys.
test-drills: redis-server .venv/.installed-dev
	$(BIN)/pytest -q -s tests/service/drills

# This runs the race and then the sweep. With flags it runs only the race: make bench FLAGS='--suite awkward -k conv'
bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks.race $(FLAGS)
	$(if $(FLAGS),,$(BIN)/python -m benchmarks.sweep)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

openapi: .venv/.installed-dev
	$(BIN)/python -c 'import yaml, pathlib, service.api; \
	pathlib.Path("openapi.yaml").write_text(yaml.safe_dump(service.api.create_app().openapi(), sort_keys=False))'

redis-server:
	@command -v redis-server >/dev/null \
	|| { [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq && apt-get install -qq -y redis-server; } \
	|| { echo "The tests need redis-server; on Debian or Ubuntu: sudo apt-get install redis-server" >&2; exit 1; }

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("hlokiln needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[stablehlo]'
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	@touch $@ .venv/.installed
