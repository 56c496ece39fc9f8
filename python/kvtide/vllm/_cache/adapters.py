"""Which LoRA adapter a request's blocks belong to, and whether the workers have its latest version.

A block's hash has the adapter's name and path, while a worker finds the weights by an integer id.
An adapter that is unloaded and loaded again gets a new id. Requests with the old id may still be
queued, and have the new one's hashes with the old weights.
"""

from typing import NamedTuple, Self

from vllm.lora.request import LoRARequest
from vllm.v1.request import Request


class Adapter(NamedTuple):
    """What block hashes know of an adapter."""

    name: str
    path: str

    @classmethod
    def of(cls, lora: LoRARequest) -> Self:
        return cls(lora.lora_name, lora.lora_path)


class Content(NamedTuple):
    """What a worker has read at its latest load of an adapter."""

    load_number: int
    digest: bytes | None
    """Of the adapter's files. It is None if there are none, or they changed meanwhile."""


class Adapters:
    def __init__(self) -> None:
        self.loaded: dict[int, Adapter | None] = {}
        """What the workers have under each id. None stands for an earlier version of an adapter."""
        self._numbers: dict[Adapter, int] = {}
        self._contents: dict[int, Content] = {}
        self._last_forgotten_load = 0

    def number(self, adapter: Adapter) -> int:
        """The core's name for an adapter."""
        return self._numbers.setdefault(adapter, len(self._numbers))

    def digest_of(self, number: int) -> bytes | None:
        """Names the weights that an adapter's cached blocks come from, if those are known."""
        load_number, digest = self._contents.get(number, (0, None))
        return digest if load_number > self._last_forgotten_load else None

    def update_contents(self, contents: dict[Adapter, Content]) -> set[Adapter]:
        """Returns the adapters whose blocks would otherwise pass for their new weights'."""
        changed = set()
        for adapter, new in contents.items():
            old = self._contents.setdefault(number := self.number(adapter), new)
            if new.load_number > old.load_number:
                if new.digest != self.digest_of(number):
                    changed.add(adapter)
                self._contents[number] = new
        return changed

    def forget_contents(self) -> bool:
        """Makes every digest unknown until its adapter's next load. Says whether any was known."""
        before = self._last_forgotten_load
        self._last_forgotten_load = max((n for n, _ in self._contents.values()), default=0)
        return self._last_forgotten_load > before

    def is_outdated(self, request: Request) -> bool:
        """Whether a request would run on other weights than those that its hashes now stand for."""
        if (lora := request.lora_request) is None or lora.load_inplace:
            return False
        adapter = Adapter.of(lora)
        return self.loaded.get(lora.lora_int_id, adapter) != adapter
