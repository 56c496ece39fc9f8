# Every target installs what it needs into .venv. It takes Python 3.11+, Rust and a C compiler.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NATIVE := python/kvtide/_native.abi3.so
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)

# maturin and cargo find their Python, and uv, through these.
export VIRTUAL_ENV := $(CURDIR)/$(VENV)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-quick test-rust lint oracle soak disk-faults ledger-kills verify-check gpu-check
.PHONY: bench bench-disk bench-estimates bench-load bench-node bench-phases bench-sharing dashboard-check
.PHONY: install model install-check lock dist test-parallel test-other-release triton-check
.PHONY: admission-check waiting-check placement-check host-check disk-check replay-check simulate-check sleep-check upgrade-check contract compat fuzz-rust

demo: model
	$(BIN)/python examples/demo.py
	$(BIN)/python examples/ranks.py

test: test-rust model
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests of the core, the library and the backend, which need no model.
test-quick: test-rust
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/library tests/placement tests/backend

test-rust: install
	cargo test --locked --package kvtide-core --package kvtide-memory --package kvtide-disk

lint: install
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo build --locked --manifest-path fuzz/Cargo.toml
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# TRACE reaches the shell through the environment, so any file name is safe.
unexport TRACE
bench: export KVTIDE_TRACE := $(value TRACE)
bench: install
	$(BIN)/python benches/side_by_side.py $${KVTIDE_TRACE:+-- "$$KVTIDE_TRACE"}

bench-load: export KVTIDE_TRACE := $(value TRACE)
bench-load: install
	$(BIN)/python benches/load.py $${KVTIDE_TRACE:+-- "$$KVTIDE_TRACE"}

# The same for a node of four ranks.
bench-node: export KVTIDE_TRACE := $(value TRACE)
bench-node: install
	$(BIN)/python benches/load.py --ranks 4 --plot target/node.svg $${KVTIDE_TRACE:+-- "$$KVTIDE_TRACE"}

bench-estimates: export KVTIDE_TRACE := $(value TRACE)
bench-estimates: install
	$(BIN)/python benches/lru_estimates.py $${KVTIDE_TRACE:+-- "$$KVTIDE_TRACE"}

# Adaptive eviction beside LRU, through changes of workload.
bench-phases:
	cargo test --locked --release --package kvtide-core --test hit_rates -- --ignored --nocapture

# Needs fio. TMPDIR chooses the disk.
bench-disk: install
	$(BIN)/python benches/disk_speed.py
	$(BIN)/python benches/disk_start.py

bench-sharing: model
	$(BIN)/python benches/three_engines.py
	$(BIN)/python benches/ten_models.py
	$(BIN)/python benches/large_pool.py
	$(BIN)/python benches/give_back.py

# 15 models, 150 engines each, 500 steps an engine: over a million steps.
oracle: install
	$(BIN)/pytest tests/backend/test_oracle.py tests/backend/test_host_oracle.py tests/backend/test_moves.py \
		tests/backend/test_weights.py tests/backend/test_beside_connectors.py tests/backend/test_disk_oracle.py \
		-k random_traffic --oracle-seeds 150

soak: install
	$(BIN)/pytest tests/backend/test_soak.py --soak-requests 1000000 -rP --show-capture=stdout

disk-faults: install
	KVTIDE_TEST_SEEDS=100 $(BIN)/pytest tests/library/test_disk_simulation.py

ledger-kills: install
	KVTIDE_TEST_KILLS=1000 $(BIN)/pytest tests/library/test_ledger.py -k killed_at_random

# `kvtide verify` must pass on its tiny models, and fail on each fault that the tests plant.
verify-check: install
	$(BIN)/pytest tests/verify/long_runs.py

admission-check: install
	$(BIN)/pytest tests/e2e/looping_clients.py -rP --show-capture=stdout

# A long prompt beside short ones, and agents that time out and retry, on real servers beside stock.
waiting-check: model
	$(BIN)/pytest tests/e2e/waiting_clients.py -rP --show-capture=stdout

# Every query of docs/grafana.json, on a real Prometheus. PROMETHEUS names its program.
export PROMETHEUS ?= prometheus
dashboard-check: model
	$(BIN)/pytest tests/e2e/dashboard_queries.py -rP --show-capture=stdout

host-check: model
	$(BIN)/pytest tests/e2e/host_servers.py -rP --show-capture=stdout

# A real server with two data-parallel ranks and two API servers.
placement-check: install
	$(BIN)/pytest tests/e2e/placed_servers.py -rP --show-capture=stdout

# Real servers on one disk tier, which are killed, restarted and given new weights.
disk-check: install
	$(BIN)/pytest tests/e2e/disk_servers.py -rP --show-capture=stdout

# Replay beside a real server's recorded chat, and beside vLLM's own layouts for CUDA.
replay-check: model
	$(BIN)/pytest tests/replay/recorded_chat.py tests/replay/agent_logs.py tests/replay/cuda_layouts.py -rP --show-capture=stdout

# `kvtide simulate` beside a real server, from its recording at another load.
simulate-check: install
	$(BIN)/pytest tests/simulate/real_server.py -rP --show-capture=stdout

# Three real servers that fit only one at a time.
sleep-check: install
	$(BIN)/pytest tests/e2e/taking_turns.py -rP --show-capture=stdout

# This builds the previous release from its commit, so it needs the repository's history.
upgrade-check: install
	$(BIN)/pytest tests/library/upgrades.py

# This one installs nothing, since a GPU machine has its own torch. It takes .venv's Python if there
# is one, or the one that GPU_PYTHON names. docs/verify.md says what that Python needs.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(GPU_PYTHON) tests/gpu/check.py

test-parallel: install
	tests/parallel/run.sh tests/parallel

# The Python tests on the supported release of vLLM that requirements.lock does not pin.
test-other-release: model
	tests/other_release.sh $(BIN)/pytest --numprocesses 2 --dist loadfile

# The kernels must compile to the same shape under Triton 3.6, which comes with torch 2.11.
triton-check: install
	$(BIN)/uv pip install --quiet --no-deps --target target/triton-3.6 triton==3.6.0
	$(BIN)/python tests/kernels/test_compilation.py target/triton-3.6

# Installs nothing, so that it can be tried on another release of vLLM.
contract:
	$(BIN)/pytest tests/backend/test_contract.py

# What a wheel of vLLM changes, or else the installed one. WHEEL travels as TRACE does.
unexport WHEEL
compat: export KVTIDE_WHEEL := $(value WHEEL)
compat:
	$(BIN)/python -m kvtide.vllm._compat $${KVTIDE_WHEEL:+-- "$$KVTIDE_WHEEL"}

# Needs `cargo install cargo-fuzz`. A stable toolchain has no sanitizers.
FUZZ_SECONDS ?= 600
fuzz-rust:
	for target in cache disk ledger; do \
		cargo fuzz run --sanitizer none $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -max_len=2000 -len_control=0 || exit; \
	done

# The wheel is built from the sdist, and zig links it against the glibc of torch's wheels.
dist: $(VENV)/installed
	rm -rf dist
	$(BIN)/maturin build --release --sdist --zig --compatibility manylinux_2_28 --out dist

install-check: model dist
	tests/install_check.sh

lock: $(VENV)/installed
	$(BIN)/uv pip compile pyproject.toml --extra vllm --group dev --universal \
		--python-version 3.11 --no-header --no-annotate --quiet --output-file requirements.lock

install: $(NATIVE)

model: install
	$(BIN)/python tests/download_model.py

$(NATIVE): $(VENV)/installed pyproject.toml $(RUST_SOURCES)
	$(BIN)/maturin develop --release --locked --uv
	touch $@

# Without bytecode, every import of vLLM takes minutes where Python may not write its own.
$(VENV)/installed: requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'kvtide needs Python 3.11 or later: run make with PYTHON=python3.11' >&2; exit 1; }
	@cargo --version || { echo 'kvtide needs Rust: see https://rustup.rs' >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $< uv
	$(BIN)/uv pip install --compile-bytecode --requirements $<
	touch $@
