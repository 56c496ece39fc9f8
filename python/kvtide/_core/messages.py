"""The arguments and results of the core's calls. Its types of these names document each field."""

from typing import Literal, NamedTuple

BlockIds = tuple[list[int], ...]
"""A row of blocks for each group."""

Step = tuple[int, int, int, int, int]
"""A request's part in a step: `start`, `end`, `num_slots`, `num_confirmed` and `length`.

It crosses for every request at every step, and a plain tuple is the cheapest to build.
"""


class Prompt(NamedTuple):
    """The facts about a request that stay the same from its start to its free."""

    num_tokens: int
    junction: int
    num_encoder_tokens: int = 0


class Hint(NamedTuple):
    """What a client says of its request's blocks."""

    priority: int
    ttl_deadline: int | None = None
    releases: bool = False
    num_tokens: int | None = None
    session: int | None = None


class Hit(NamedTuple):
    """A request's longest cached prefix."""

    blocks: BlockIds
    num_tokens: int
    junction: int


class RowPatch(NamedTuple):
    """A remap: a request's row gets other blocks from this column on."""

    request_id: str
    group: int
    column: int
    blocks: list[int]


class Checkpoint(NamedTuple):
    """A recurrent state that the worker saves from this offset into the request's chunk."""

    request_id: str
    group: int
    offset: int
    block: int


class SavedState(NamedTuple):
    """A block with a request's recurrent state after exactly `position` tokens."""

    group: int
    block: int
    position: int


class BlockHashes(NamedTuple):
    """The prefixes under which lookups find a block. Each hash is padded to 32 bytes."""

    group: int
    hash: bytes
    num_tokens: int
    partial_hash: bytes | None


class Command(NamedTuple):
    """A map or an unmap of one extent."""

    number: int
    extent: int
    is_map: bool


class Transfer(NamedTuple):
    """Blocks to store to the host, or to load from it for a request."""

    number: int
    request_id: str | None
    device_blocks: list[int]
    host_blocks: list[int]


class HostStats(NamedTuple):
    """The blocks that the host tier holds, and those that it has handled so far."""

    num_in_both: int
    num_only_on_host: int
    num_stored: int
    num_loaded: int


class DiskJob(NamedTuple):
    """Some work for the disk. A key is a hash of 32 bytes, and then a group in two."""

    number: int
    operation: Literal["find", "keep", "read", "write"]
    request_id: str | None
    adapter: int | None
    keys: list[bytes]
    host_blocks: list[int]
    values: list[float]


class DiskHits(NamedTuple):
    """What the disk has done for one engine so far."""

    num_hit_tokens: int
    num_unread_tokens: int


class Published(NamedTuple):
    """The event that a prefix of the request being published has come onto the device."""

    group: int
    position: int


class Removed(NamedTuple):
    """The event that a prefix has lost its last device block."""

    group: int
    hash: bytes


class Loaded(NamedTuple):
    """The event that a prefix has come onto the device from the host."""

    group: int
    hash: bytes


class OnHost(NamedTuple):
    """The event that the host has gained or lost a block."""

    group: int
    hash: bytes
    is_stored: bool


class Cleared(NamedTuple):
    """The event that the cache was reset."""
