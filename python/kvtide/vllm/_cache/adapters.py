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


class Adapters:
    def __init__(self) -> None:
        self.loaded: dict[int, Adapter | None] = {}
        """What the workers have under each id. None stands for an earlier version of an adapter."""
        self._numbers: dict[Adapter, int] = {}

    def number(self, adapter: Adapter) -> int:
        """The core's name for an adapter."""
        return self._numbers.setdefault(adapter, len(self._numbers))

    def is_outdated(self, request: Request) -> bool:
        """Whether a request would run on other weights than those that its hashes now stand for."""
        if (lora := request.lora_request) is None or lora.load_inplace:
            return False
        adapter = Adapter.of(lora)
        return self.loaded.get(lora.lora_int_id, adapter) != adapter
