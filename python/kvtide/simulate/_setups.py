"""The ways to run a node that are compared: stock vLLM as it comes and at its best, and kvtide."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvtide.simulate._balancers import Balancer, PrefixRouter, VllmBalancer
from kvtide.simulate._disk import SharedDisk
from kvtide.simulate._engine import Hardware
from kvtide.simulate._link import host_link
from kvtide.simulate._node import Node
from kvtide.simulate._placed import KvtidePlacement

_BY_HITS = {"cache_aware_admission_window": 64, "cache_aware_admission_threshold": 0}
_SMALL_CHUNKS = {"long_prefill_token_threshold": 512}


class Server(NamedTuple):
    """One way to start the node."""

    hardware: Hardware
    backend: str
    engine_args: dict[str, Any]
    balancer: Callable[[Node], Balancer] = VllmBalancer

    def start(self) -> Node:
        engine, num_ranks, lockstep, _, disk_bytes, disk_bandwidth = self.hardware
        has_disk = disk_bytes and self.backend == "kvtide"
        return Node(
            self.backend,
            engine,
            num_ranks=num_ranks,
            lockstep=lockstep,
            balancer=self.balancer,
            link=SharedDisk(engine, disk_bytes, disk_bandwidth) if has_disk else host_link,
            **self.engine_args,
        )

    @property
    def tuning(self) -> str:
        """What sets it apart from stock's defaults, as an operator would bring that about."""
        names = (name for name in self.engine_args if name in _BY_HITS | _SMALL_CHUNKS)
        flags = " ".join(f"--{name.replace('_', '-')} {self.engine_args[name]}" for name in names)
        router = "a cache-aware router" if self.balancer is PrefixRouter else ""
        return " and ".join(filter(None, [router, flags]))


class Setup(NamedTuple):
    label: str
    servers: Sequence[Server]
    """Each load is run on all of them, and the best is reported."""


def stock(hardware: Hardware) -> Server:
    """Its own disk tier works on real files, so each rank gets its share of the disk as memory."""
    num_bytes = hardware.host_bytes + hardware.disk_bytes / hardware.num_ranks
    offloading = {"kv_offloading_size": num_bytes / 2**30} if num_bytes else {}
    return Server(hardware, "default", offloading)


def tuned_stock(hardware: Hardware) -> list[Server]:
    """Stock's defaults, and each combination of the flags that can beat them."""
    default = stock(hardware)
    balancer = PrefixRouter if hardware.num_ranks > 1 else VllmBalancer
    tuned = [
        default._replace(engine_args=default.engine_args | window | chunks, balancer=balancer)
        for window in ({}, _BY_HITS)
        for chunks in ({}, _SMALL_CHUNKS)
    ]
    return tuned if default in tuned else [default, *tuned]


def kvtide(hardware: Hardware, **options: Any) -> Server:
    tiers: dict[str, Any] = {"host": hardware.host_bytes} if hardware.host_bytes else {}
    if hardware.disk_bytes:
        tiers |= {"disk": hardware.disk_bytes, "disk_path": "modelled"}
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": tiers | options}
    is_placed = hardware.num_ranks > 1 and options.get("placement") != "stock"
    balancer = KvtidePlacement if is_placed else VllmBalancer
    return Server(hardware, "kvtide", {"additional_config": chosen}, balancer)


def usual_setups(hardware: Hardware, **options: Any) -> list[Setup]:
    return [
        Setup("Stock", [stock(hardware)]),
        Setup("Stock, tuned", tuned_stock(hardware)),
        Setup("kvtide", [kvtide(hardware, **options)]),
    ]
