"""`kvtide status URL`."""

import json
from dataclasses import asdict, astuple

from kvtide._sizes import format_size
from kvtide._tables import print_table, printable
from kvtide.cli._scrape import Server, scrape


def server_status(url: str, as_json: bool) -> int:
    server = scrape(url)
    if as_json:
        print(json.dumps(asdict(server)))
        return 0
    _say(f"Serving {', '.join(server.models)}")
    _say(f"On: {', '.join(server.features_on) or 'nothing'}")
    for feature, cause in server.features_off.items():
        _say(f"Off: {feature}, because {cause}")
    print()
    _print_tiers(server)
    print()
    _print_gain(server)
    print()
    ranks = [list(map(str, astuple(rank))) for rank in server.ranks]
    print_table([["RANK", "RUNNING", "WAITING", "OF THOSE, HELD"], *ranks], "left")
    return 0


def _say(line: str) -> None:
    print(printable(line))


def _print_tiers(server: Server) -> None:
    rows = [
        [
            tier.name,
            format_size(tier.size_bytes),
            _share(tier.filled_bytes, tier.size_bytes),
            _share(tier.hit_tokens, server.prompt_tokens),
        ]
        for tier in server.tiers
    ]
    print_table([["TIER", "SIZE", "FILLED", "HIT"], *rows], "left")


def _print_gain(server: Server) -> None:
    if not (total := server.prompt_tokens):
        print("No prompt has been looked up yet.")
        return
    hit = sum(tier.hit_tokens for tier in server.tiers)
    lru = {scale: _share(count, total) for scale, count in server.lru_hit_tokens.items()}
    _say(f"Hit: {_share(hit, total)} of {total:,} prompt tokens")
    same_pool = lru.pop("1", "-")
    larger = "".join(f", {rate} with {scale}x" for scale, rate in lru.items())
    _say(f"LRU would have hit: {same_pool} with the device's pool{larger}")
    _print_shares("Missed", server.missed_tokens, total)
    _print_shares("Placed", server.placed_requests, sum(server.placed_requests.values()))


def _print_shares(title: str, counts: dict[str, int], whole: int) -> None:
    if shares := [f"{_share(count, whole)} {name}" for name, count in counts.items() if count]:
        _say(f"{title}: {', '.join(shares)}")


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"
