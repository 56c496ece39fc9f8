"""Options and sizes are refused with a reason, or else they read back as they are printed."""

import json
from dataclasses import fields

import atheris
from mutations import damaged, edited, fuzz, require_explained

with atheris.instrument_imports(include=["kvtide"]):
    from kvtide._sizes import Size, format_size, format_tokens, parse_tokens
    from kvtide.replay._geometry import Geometry
    from kvtide.replay._model import FULL, Model
    from kvtide.replay._pools import MIN_POOL_BLOCKS, parse_pools
    from kvtide.vllm._options import Options

SIZES = ["24GiB", "1.5 g", "50%", "4096", "500k", "1e6", "1M,2 GB"]
WORDS = [*(field.name for field in fields(Options)), "lru", "adaptive", "fixed", "elastic", *SIZES]
GEOMETRY = Geometry.of(Model({FULL: 2}, values_per_token=128), 16, 2)


def options(source):
    given = edited(source, {}, WORDS)
    if source.ConsumeBool():
        given = damaged(source, json.dumps(given).encode()).decode(errors="surrogateescape")
    parsed = Options.parse(given)
    return lambda: Options.parse(str(parsed)) == parsed


def size(source):
    n = Size.parse(typed(source)).bytes(of_total=1000)
    return lambda: abs(Size.parse(format_size(n)).bytes(0) - n) <= 1 + n / 200


def tokens(source):
    n = parse_tokens(typed(source)) or 0
    return lambda: abs(parse_tokens(format_tokens(n)) - n) <= 1 + n / 200


def pools(source):
    sizes = parse_pools(typed(source), GEOMETRY)
    return lambda: min(size.blocks for size in sizes) >= MIN_POOL_BLOCKS


def typed(source):
    return damaged(source, source.PickValueInList(SIZES).encode()).decode(errors="surrogateescape")


def check(source):
    try:
        holds = source.PickValueInList([options, size, tokens, pools])(source)
    except ValueError as error:
        require_explained(error)
        return
    assert holds()


if __name__ == "__main__":
    fuzz(check)
