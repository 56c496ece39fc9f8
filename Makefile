# Every target installs what it needs into .venv. It takes Python 3.11+, Rust and a C compiler.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NATIVE := python/kvtide/_native.abi3.so
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)

# maturin and cargo find their Python, and uv, through these.
export VIRTUAL_ENV := $(CURDIR)/$(VENV)
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Under `make --jobs`, cargo would otherwise look for a job server that it is not given.
unexport MAKEFLAGS MFLAGS

# `make help` prints each text that follows two hashes.
.PHONY: $(shell sed -n 's/^\([a-z-]*\):.*  \#\# .*/\1/p' Makefile) test-rust model

help:  ## Lists these targets
	@awk -F ':.*  ## ' '/^## / { print "\n" substr($$0, 4) } NF == 2 && /^[a-z]/ { printf "  %-20s%s\n", $$1, $$2 }' Makefile

## Try it

demo: model  ## Real servers on the CPU: hits, the host tier, shared memory and placement
	$(BIN)/python examples/demo.py
	$(BIN)/python examples/ranks.py

# This one installs nothing, since a GPU machine has its own torch. It takes .venv's Python if there
# is one, or the one that GPU_PYTHON names.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:  ## Real engines, elastic memory and the kernels on a GPU
	$(GPU_PYTHON) tests/gpu/check.py

# A file's name reaches the shell through the environment, so any name is safe.
unexport TRACE WHEEL
export KVTIDE_TRACE := $(value TRACE)
export KVTIDE_WHEEL := $(value WHEEL)
ON_TRACE := $${KVTIDE_TRACE:+-- "$$KVTIDE_TRACE"}

# This installs nothing either, so that it can be tried on another release of vLLM.
compat:  ## What WHEEL=FILE, or else the installed vLLM, changes for kvtide
	$(BIN)/python -m kvtide.vllm._compat $${KVTIDE_WHEEL:+-- "$$KVTIDE_WHEEL"}

## Measure it. TRACE=FILE replaces the generated traffic

bench: install  ## The scheduler's speed beside stock vLLM's
	$(BIN)/python benches/side_by_side.py $(ON_TRACE)

RANKS ?= 1
bench-load: install  ## Simulated throughput and waits of one rank, or of RANKS=4
	$(BIN)/python benches/load.py --ranks $(RANKS) $(ON_TRACE)

bench-eviction: install  ## Eviction beside LRU as traffic changes, and the error of LRU's estimates
	cargo test --locked --release --package kvtide-core --test hit_rates -- --ignored --nocapture
	$(BIN)/python benches/lru_estimates.py $(ON_TRACE)

bench-disk: install  ## The disk tier under simulated load, and beside fio, which it needs, in TMPDIR
	$(BIN)/python benches/disk_load.py $(ON_TRACE)
	$(BIN)/python benches/disk_speed.py
	$(BIN)/python benches/disk_start.py

bench-sharing: model  ## Engines that share a device
	$(BIN)/python benches/three_engines.py
	$(BIN)/python benches/ten_models.py
	$(BIN)/python benches/large_pool.py
	$(BIN)/python benches/give_back.py

## Test it

# In the folders' order the slow files start early, so that neither process ends long before the other.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: test-rust model  ## The tests that every change must pass, without the long ones below
	$(PYTEST)

test-quick: test-rust  ## Those of them that need no model
	$(PYTEST) tests/library tests/placement tests/backend

test-rust: install
	cargo test --locked --package kvtide-core --package kvtide-memory --package kvtide-disk

lint: install  ## rustfmt, clippy, ruff and mypy
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo check --locked --manifest-path fuzz/Cargo.toml --target-dir target
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

LONG_TESTS := \
	$(addprefix tests/e2e/,disk_servers.py host_servers.py identities.py looping_clients.py) \
	$(addprefix tests/e2e/,placed_servers.py taking_turns.py waiting_clients.py) \
	$(addprefix tests/replay/,agent_logs.py cuda_layouts.py recorded_chat.py) \
	tests/simulate/real_server.py tests/verify/long_runs.py tests/library/upgrades.py \
	$(shell grep -rlF --include='test_*.py' mark.long tests)
test-long: model  ## Real servers, verify and the previous release. ONLY=disk chooses by name
	$(BIN)/pytest $(LONG_TESTS) --long -k '$(ONLY)' -rP --show-capture=stdout

test-parallel: install  ## Engines on several processes, hosts and containers
	tests/parallel/run.sh tests/parallel

test-other-release: model  ## The tests on vLLM 0.35, and the kernels on Triton 3.6
	tests/other_release.sh $(PYTEST)
	$(BIN)/uv pip install --quiet --no-deps --target target/triton-3.6 triton==3.6.0
	$(BIN)/python tests/kernels/test_compilation.py target/triton-3.6

ORACLE_TESTS := test_oracle test_host_oracle test_disk_oracle test_moves test_weights test_beside_connectors
oracle: install  ## Over a million steps of random traffic, with every read checked
	$(BIN)/pytest --numprocesses 2 $(ORACLE_TESTS:%=tests/backend/%.py) -k random_traffic --oracle-seeds 150

soak: install  ## A million requests, a thousand killed engines, and a hundred failing disks
	$(BIN)/pytest tests/backend/test_soak.py --soak-requests 1000000 -rP --show-capture=stdout
	KVTIDE_TEST_KILLS=1000 $(BIN)/pytest tests/library/test_ledger.py -k killed_at_random
	KVTIDE_TEST_SEEDS=100 $(BIN)/pytest tests/library/test_disk_simulation.py

# A stable toolchain has no sanitizers.
FUZZ_SECONDS ?= 600
fuzz-rust:  ## The core, and the readers of the disk tier and the ledger. It needs cargo-fuzz
	for target in cache disk ledger; do \
		cargo fuzz run --sanitizer none $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -max_len=2000 -len_control=0 || exit; \
	done

deploy-check: model  ## The manual's commands, deploy/ and the dashboard. It needs Prometheus
	$(BIN)/uv pip install --quiet --constraints requirements.lock --group deploy
	$(BIN)/pytest $(wildcard tests/deploy/*.py) -rP --show-capture=stdout

## Release it

# The wheel is built from the sdist, and zig links it against the glibc of torch's wheels.
dist: $(VENV)/installed  ## The sdist and the wheel
	rm -rf dist
	$(BIN)/maturin build --release --sdist --zig --compatibility manylinux_2_28 --out dist

install-check: model dist  ## Installs the wheel and a git URL as a user would, and serves with each
	tests/install_check.sh

lock: $(VENV)/installed  ## Rewrites requirements.lock after a change of dependencies
	$(BIN)/uv pip compile pyproject.toml --extra vllm --group dev --universal \
		--python-version 3.11 --no-header --no-annotate --quiet --output-file requirements.lock

install: $(NATIVE)  ## Only installs and builds

model: install
	$(BIN)/python tests/download_model.py

$(NATIVE): $(VENV)/installed pyproject.toml $(RUST_SOURCES)
	$(BIN)/maturin develop --release --locked --uv
	touch $@

# Without bytecode, every import of vLLM takes minutes where Python may not write its own.
COMPILE_BYTECODE := --compile-bytecode
$(VENV)/installed: requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'kvtide needs Python 3.11 or later: run make with PYTHON=python3.11' >&2; exit 1; }
	@cargo --version || { echo 'kvtide needs Rust: see https://rustup.rs' >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $< uv
	$(BIN)/uv pip install $(COMPILE_BYTECODE) --requirements $<
	touch $@
