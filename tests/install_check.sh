#!/bin/sh
# `make install-check`: install as users do, from a wheel and from a git URL of HEAD, each into a
# clean environment outside the checkout. Then run the serving tests against each.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

check() {
    uv venv --quiet --python "$(command -v python)" "$work/$1"
    (cd "$work" && uv pip install --quiet --compile-bytecode --python "$work/$1" "kvtide[vllm] @ $2")
    pytest tests/test_serving.py --environment "$work/$1"
    rm -rf "${work:?}/$1"
}

maturin build --release --out "$work/dist"
check from-wheel "file://$(echo "$work"/dist/*.whl)"
git clone --quiet --bare . "$work/kvtide.git"
check from-git "git+file://$work/kvtide.git"
