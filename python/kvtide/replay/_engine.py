"""Runs prompts through the Rust core, one at a time, with the calls that the scheduler makes."""

from kvtide._layout import Layout
from kvtide._native import Manager
from kvtide.replay._geometry import STEP_TOKENS
from kvtide.replay._prompts import Prompt

_REQUEST = "replayed"


class Engine:
    def __init__(self, layout: Layout) -> None:
        self._core = Manager(layout)

    @property
    def missed_tokens(self) -> dict[str, int]:
        return self._core.missed_tokens

    def prefill(self, prompt: Prompt) -> int:
        """Serves a prompt that fits the pool, and returns how many of its tokens hit."""
        core, length, hashes = self._core, prompt.length, prompt.hashes
        core.begin_step()
        _, num_hit, junction = core.lookup(hashes, length - 1, length)
        shape = (length, junction, 0)

        def step_from(start: int) -> tuple[int, int, int, int, int]:
            end = min(start + STEP_TOKENS, length)
            end = start + core.split((start, end, end, start, length), shape, length)
            return start, end, end, start, length

        step = step_from(num_hit)
        granted = core.allocate(
            _REQUEST,
            hashes,
            step,
            shape,
            num_reused=num_hit,
            must_fit=True,
            headroom=0,
            reserved=0,
            unzeroed_groups=(),
            keeps_own_blocks=False,
        )
        assert granted is not None, "a request that is alone and fits is never refused"
        core.publish(_REQUEST, hashes, step[1])
        self._answer_step(continued=set())
        while step[1] < length:
            core.begin_step()
            granted = core.advance(_REQUEST, hashes, step := step_from(step[1]))
            assert granted is not None, "a request that is alone and fits is never preempted"
            self._answer_step(continued={_REQUEST})
        core.release(core.detach(_REQUEST, length, is_complete=True))
        return num_hit

    def _answer_step(self, continued: set[str]) -> None:
        if (moment := self._core.moment_to_answer) is not None:
            self._core.merge_in_step(continued)
            self._core.end_step(moment)
