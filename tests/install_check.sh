#!/bin/sh
# `make install-check`: install as users do, from the wheel that `make dist` built from the sdist,
# and from a git URL of HEAD. Each goes into a clean environment outside the checkout, must have
# every module, and runs the serving tests and `kvtide verify`.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

modules() {
    (cd "$1" && find -L kvtide -name '*.py' -o -name '*.pyi' -o -name py.typed | sort)
}

check() {
    uv venv --quiet --python "$(command -v python)" "$work/$1"
    (cd "$work" && uv pip install --quiet --compile-bytecode --python "$work/$1" "kvtide[vllm] @ $2")
    modules "$work/$1"/lib/python*/site-packages | diff "$work/modules" -
    pytest tests/e2e/test_serving.py --environment "$work/$1"
    (cd "$work" && KVTIDE_CPU=1 HF_HUB_OFFLINE=1 "$work/$1/bin/kvtide" verify)
    rm -rf "${work:?}/$1"
}

modules python >"$work/modules"
check from-wheel "file://$(echo "$PWD"/dist/*.whl)"
git clone --quiet --bare . "$work/kvtide.git"
check from-git "git+file://$work/kvtide.git"
