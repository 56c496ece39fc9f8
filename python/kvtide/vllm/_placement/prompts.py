"""From one of vLLM's requests to placement's prompts."""

from collections.abc import Mapping

import numpy as np
from vllm.v1.engine import EngineCoreRequest

from kvtide._placement import Prompt


class Context:
    """A request's tokens so far, with all else that keeps its blocks apart from others'."""

    def __init__(
        self, request: EngineCoreRequest, adapter_changes: Mapping[tuple[str, str], int]
    ) -> None:
        self.answer: list[int] = []
        tokens, embeds = request.prompt_token_ids, request.prompt_embeds
        self._num_tokens = len(tokens if embeds is None else embeds)  # type: ignore[arg-type]
        # Embeddings would take far longer to hash than a front end can spare.
        has_keys = embeds is None and not request.params.skip_reading_prefix_cache
        self._tokens = np.asarray(tokens, np.int32) if has_keys else None
        lora = request.lora_request
        adapter = lora and (lora.lora_name, lora.lora_path)
        num_changes = adapter and adapter_changes.get(adapter, 0)
        self._scope = repr((request.cache_salt or None, adapter, num_changes))
        features = request.mm_features or ()
        self._media = [(feature.mm_position.offset, feature.identifier) for feature in features]
        self._latest = Prompt.of_length(0)

    def as_prompt(self) -> Prompt:
        if self._tokens is None:
            return Prompt.of_length(self._num_tokens + len(self.answer))
        tokens = self._tokens
        # The last token of an answer is never computed.
        if computed := self.answer[:-1]:
            tokens = np.concatenate((tokens, np.array(computed, np.int32)))
        self._latest = Prompt.of_tokens(tokens, self._scope, self._media, self._latest.keys)
        return self._latest
