#!/bin/sh
# Runs a command on another release of vLLM, and leaves .venv as it is.
# The release is installed once into a folder that then comes first on Python's path.
#
#     tests/other_release.sh .venv/bin/pytest tests/backend
set -eu

# The supported release that requirements.lock does not pin, and what it needs beyond that file.
packages="vllm==0.35.0 orjson==3.13.0"

bin=$(dirname "$0")/../.venv/bin
folder=${XDG_CACHE_HOME:-$HOME/.cache}/kvtide/$(echo "$packages" | tr -c 'a-z0-9.\n' -)
if [ ! -e "$folder/installed" ]; then
    # shellcheck disable=SC2086
    "$bin/uv" pip install --python "$bin/python" --target "$folder" --no-deps --compile-bytecode $packages
    touch "$folder/installed"
fi
PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} exec "$@"
