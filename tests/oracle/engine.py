"""vLLM's real scheduler over a stand-in for the GPU, which checks every slot that a step reads.

A slot holds a fingerprint of the prefix whose last token it stands for. The worker knows only
what the scheduler's outputs tell it, as a real one does.
"""

from collections import deque
from dataclasses import dataclass
from itertools import accumulate

from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from bare_scheduler import build_scheduler, engine_config, new_request, stock_hasher


class WrongReadError(AssertionError):
    pass


def fingerprints(tokens):
    return list(accumulate(tokens, lambda prefix, token: hash((prefix, token)), initial=0))[1:]


def continuation(prompt, num_tokens):
    """What the model answers. It has few tokens, so that answers and prompts often coincide."""
    tokens = list(prompt)
    for _ in range(num_tokens):
        tokens.append(fingerprints(tokens)[-1] % 3)
    return tokens[len(prompt) :]


@dataclass
class _Sequence:
    tokens: list[int]
    blocks: list[int]
    num_computed: int


class CheckedWorker:
    def __init__(self, block_size):
        self._block_size = block_size
        self._slots = {}
        self._sequences = {}

    def run(self, step):
        for new in step.scheduled_new_reqs:
            tokens, (blocks,) = list(new.prefill_token_ids), new.block_ids
            self._sequences[new.req_id] = _Sequence(tokens, list(blocks), new.num_computed_tokens)
        cached = step.scheduled_cached_reqs
        for name, added in zip(cached.req_ids, cached.new_block_ids, strict=True):
            self._sequences[name].blocks += added[0] if added else []

        drafts, inputs, expected = step.scheduled_spec_decode_tokens, {}, {}
        for name, count in step.num_scheduled_tokens.items():
            sequence = self._sequences[name]
            inputs[name] = (sequence.tokens + drafts.get(name, []))[: sequence.num_computed + count]
            expected[name] = self._contents(sequence, inputs[name])
            self._slots.update(expected[name][sequence.num_computed :])
        # A layer writes for the whole batch before it attends.
        for name, contents in expected.items():
            for position, (slot, fingerprint) in enumerate(contents):
                if self._slots.get(slot) != fingerprint:
                    raise WrongReadError(f"{name} read a wrong slot for position {position}")
        sampled = [self._sample(self._sequences[name], tokens) for name, tokens in inputs.items()]
        return ModelRunnerOutput(req_ids=list(inputs), sampled_token_ids=sampled)

    def _contents(self, sequence, tokens):
        places = (divmod(position, self._block_size) for position in range(len(tokens)))
        slots = [(sequence.blocks[index], offset) for index, offset in places]
        return list(zip(slots, fingerprints(tokens), strict=True))

    @staticmethod
    def _sample(sequence, inputs):
        if len(inputs) < len(sequence.tokens):
            sequence.num_computed = len(inputs)
            return []
        sampled = []
        for draft in [*inputs[len(sequence.tokens) :], None]:
            sampled += continuation(sequence.tokens + sampled, 1)
            if sampled[-1] != draft:
                break
        sequence.tokens += sampled
        sequence.num_computed = len(sequence.tokens) - 1
        return sampled


class CheckedEngine:
    def __init__(self, backend, num_blocks, **engine_args):
        config = engine_config(backend, **engine_args)
        self.scheduler = build_scheduler(config, num_blocks)
        self.manager = self.scheduler.kv_cache_manager
        self.answers = {}
        self.admitted_at = {}
        """For each request, where each of its admissions started."""
        self._hasher = stock_hasher(self.scheduler.block_size)
        self._worker = CheckedWorker(self.scheduler.block_size)
        self._in_flight = deque()
        self._max_in_flight = config.max_concurrent_batches

    def add(self, name, prompt, max_tokens, **fields):
        request = new_request(name, list(prompt), max_tokens, self._hasher, **fields)
        self.scheduler.add_request(request)
        return request

    def step(self):
        step = self.scheduler.schedule()
        for new in step.scheduled_new_reqs:
            self.admitted_at.setdefault(new.req_id, []).append(new.num_computed_tokens)
        self._in_flight.append((step, self._worker.run(step)))
        if len(self._in_flight) == self._max_in_flight:
            self._settle()

    def drain(self):
        """Run until there is no work."""
        for _ in range(10_000):
            if not self.scheduler.get_num_unfinished_requests():
                break
            self.step()
        else:
            raise AssertionError("the scheduler has stalled")
        while self._in_flight:
            self._settle()

    def _settle(self):
        step, result = self._in_flight.popleft()
        for batch in self.scheduler.update_from_output(step, result).values():
            for output in batch.outputs:
                self.answers.setdefault(output.request_id, []).extend(output.new_token_ids)
        if num_drafts := self.scheduler.num_spec_tokens:
            drafts = [[0] * num_drafts for _ in result.req_ids]
            self.scheduler.update_draft_token_ids(DraftTokenIds(result.req_ids, drafts))
