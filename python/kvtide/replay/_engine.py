"""Runs prompts through the Rust core, one at a time, with the calls that the scheduler makes."""

from kvtide._core.layout import Layout
from kvtide._core.messages import Prompt, Step
from kvtide._native import Manager
from kvtide.replay._geometry import STEP_TOKENS
from kvtide.replay._prompts import TracePrompt

_REQUEST = "replayed"


class Engine:
    def __init__(self, layout: Layout) -> None:
        self._core = Manager(layout)

    @property
    def missed_tokens(self) -> dict[str, int]:
        return self._core.missed_tokens

    def prefill(self, traced: TracePrompt) -> int:
        """Serves a prompt that fits the pool, and returns how many of its tokens hit."""
        core, length, hashes = self._core, traced.length, traced.hashes
        core.begin_step()
        hit = core.lookup(hashes, length - 1, length)
        prompt = Prompt(length, hit.junction)

        def step_from(start: int) -> Step:
            end = min(start + STEP_TOKENS, length)
            end = start + core.split((start, end, end, start, length), prompt, length)
            return start, end, end, start, length

        step = step_from(hit.num_tokens)
        granted = core.allocate(
            _REQUEST, hashes, step, prompt, num_reused=hit.num_tokens, must_fit=True
        )
        assert granted is not None, "a request that is alone and fits is never refused"
        core.publish(_REQUEST, hashes, step[1])
        self._ack_step(continued=set())
        while step[1] < length:
            core.begin_step()
            granted = core.advance(_REQUEST, hashes, step := step_from(step[1]))
            assert granted is not None, "a request that is alone and fits is never preempted"
            self._ack_step(continued={_REQUEST})
        core.finish_free(core.defer_free(_REQUEST, length, is_complete=True))
        return hit.num_tokens

    def _ack_step(self, continued: set[str]) -> None:
        if (step_id := self._core.step_to_ack) is not None:
            self._core.remap_in_step(continued)
            self._core.ack(step_id)
