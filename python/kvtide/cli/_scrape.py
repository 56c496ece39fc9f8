"""What a server's `/metrics` say of its cache, summed over its data-parallel ranks."""

from dataclasses import dataclass
from http.client import HTTPException
from urllib.parse import urlsplit
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from kvtide._tables import printable

_TIMEOUT_SECONDS = 10
_MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Tier:
    name: str
    size_bytes: int
    filled_bytes: int
    hit_tokens: int


@dataclass(frozen=True)
class Rank:
    rank: int
    running: int
    waiting: int
    held: int
    """Those of the waiting requests that admission is holding."""


@dataclass(frozen=True)
class Server:
    """The counts of tokens and requests are since the server started."""

    models: list[str]
    features_on: list[str]
    features_off: dict[str, str]
    """The cause and the remedy, for each feature that is off against the options."""
    tiers: list[Tier]
    prompt_tokens: int
    missed_tokens: dict[str, int]
    """By cause."""
    lru_hit_tokens: dict[str, int]
    """By multiple of the device's pool."""
    placed_requests: dict[str, int]
    """By outcome."""
    ranks: list[Rank]


class _Metrics:
    def __init__(self, text: str) -> None:
        families = text_string_to_metric_families(text)
        self._samples = [sample for family in families for sample in family.samples]

    def in_force(self, name: str) -> list[dict[str, str]]:
        """The labels of an info metric, without the series that have ended."""
        return [it.labels for it in self._samples if it.name == f"vllm:{name}" and it.value]

    def by(self, label: str, name: str) -> dict[str, int]:
        sums: dict[str, int] = {}
        for sample in self._samples:
            if sample.name == f"vllm:{name}":
                key = sample.labels.get(label, "")
                sums[key] = sums.get(key, 0) + round(sample.value)
        return sums

    def total(self, name: str) -> int:
        return sum(self.by("engine", name).values())

    def shared(self, name: str) -> int:
        """A figure that each rank reports for them all."""
        return max(self.by("engine", name).values(), default=0)


def scrape(url: str) -> Server:
    metrics = _fetch(url)
    if not (models := list(metrics.by("model_name", "kvtide_mapped_bytes"))):
        raise ValueError(
            f"{printable(url)} has no metrics of kvtide's. It runs without "
            "--kv-cache-backend kvtide, with --disable-log-stats, or with vLLM's Rust front end."
        )
    features = metrics.in_force("kvtide_feature_info")
    missed = metrics.by("cause", "kvtide_missed_tokens_total")
    tiers = _tiers(metrics)
    return Server(
        models=models,
        features_on=list(dict.fromkeys(row["feature"] for row in features if row["state"] == "on")),
        features_off={row["feature"]: row["cause"] for row in features if row.get("cause")},
        tiers=[tier for tier in tiers if tier.name == "device" or tier.size_bytes],
        prompt_tokens=metrics.total("prefix_cache_queries_total"),
        missed_tokens=missed,
        lru_hit_tokens=metrics.by("scale", "kvtide_lru_hit_tokens_total"),
        placed_requests=metrics.by("outcome", "kvtide_placed_requests_total"),
        ranks=_ranks(metrics),
    )


def _fetch(url: str) -> _Metrics:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise ValueError(f"{printable(url)} is not a server's URL, like http://127.0.0.1:8000")
    # People have the API's address at hand, which ends in /v1.
    root = parts.path.rstrip("/").removesuffix("/metrics").removesuffix("/v1")
    address = parts._replace(path=f"{root}/metrics").geturl()
    try:
        with urlopen(address, timeout=_TIMEOUT_SECONDS) as reply:
            body: bytes = reply.read(_MAX_BYTES + 1)
    except (OSError, HTTPException) as error:
        reason = printable(str(getattr(error, "reason", error)))
        raise ValueError(f"cannot read {printable(address)}: {reason}") from None
    if len(body) > _MAX_BYTES:
        raise ValueError(f"{printable(address)} has more than {_MAX_BYTES >> 20} MiB of metrics")
    try:
        return _Metrics(body.decode())
    except ValueError:
        raise ValueError(f"{printable(address)} is not in Prometheus's text format") from None


def _tiers(metrics: _Metrics) -> list[Tier]:
    total = metrics.total
    # What is read from the disk is then loaded from the host, and counts for both.
    num_from_disk = total("kvtide_disk_hit_tokens_total")
    return [
        Tier(
            "device",
            total("kvtide_mapped_bytes"),
            total("kvtide_in_use_bytes") + total("kvtide_cached_bytes"),
            total("prefix_cache_hits_total"),
        ),
        Tier(
            "host",
            total("kvtide_host_bytes"),
            total("kvtide_host_cached_bytes"),
            total("kvtide_host_hit_tokens_total") - num_from_disk,
        ),
        Tier(
            "disk",
            metrics.shared("kvtide_disk_bytes"),
            metrics.shared("kvtide_disk_used_bytes"),
            num_from_disk,
        ),
    ]


def _ranks(metrics: _Metrics) -> list[Rank]:
    names = ("num_requests_running", "num_requests_waiting", "kvtide_held_requests")
    counts = [metrics.by("engine", name) for name in names]
    return [
        Rank(int(rank), *(count.get(rank, 0) for count in counts))
        for rank in sorted(counts[0], key=int)
    ]
