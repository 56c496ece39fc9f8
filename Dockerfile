# vLLM's own image, with kvtide added. Build it in a checkout, as docs/deploying.md shows.
ARG VLLM_VERSION=0.36.0

FROM rust:1.88-bookworm AS wheel
# The base image decides the versions of Debian's packages.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
# zig links the extension against an old glibc, since vLLM's image may have an older one than this.
RUN python3 -m venv tools \
    && tools/bin/pip install --no-cache-dir --constraint requirements.lock maturin ziglang \
    && PATH="$PWD/tools/bin:$PATH" \
        maturin build --release --locked --zig --compatibility manylinux_2_28 --out dist

FROM vllm/vllm-openai:v${VLLM_VERSION}
# With no extra named, the image keeps its own vLLM, torch and Triton.
RUN --mount=from=wheel,source=/src/dist,target=/dist \
    uv pip install --no-cache --compile-bytecode --python "$(command -v python3)" /dist/*.whl \
    && kvtide --version
