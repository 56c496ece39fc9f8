"""Runs the scheduler's outputs on the checked layers."""

from vllm.v1.core import single_type_kv_cache_manager as kinds
from vllm.v1.outputs import ModelRunnerOutput

from kvtide.vllm._cache import remaps
from support.oracle import attention, recurrent
from support.oracle.memory import Chunk, Memory, Sequence, empty_prefix, fingerprints, next_token
from support.vllm_releases import ordered_checkpoints


class CheckedWorker:
    def __init__(self, scheduler, rng):
        self.memory = Memory(scheduler.needs_kv_cache_zeroing)
        self.layers = list(_layers(scheduler, self.memory))
        self.chance_of_a_right_draft = 0.7
        self._rng, self._replay = rng, scheduler.prefix_replay_tokens
        self.versions = {}
        """The version of the weights on which each request was last admitted, if not the first."""
        self._sequences = {}

    def run(self, step, released):
        """The step's output, and the blocks that each request used. `released` turn to poison."""
        self._update(step)
        for block in released:
            self.memory.poison(block)
        chunks = [self._chunk(step, name) for name in step.num_scheduled_tokens]
        for layer in self.layers:
            # A layer writes for the whole batch before it attends.
            for phase in (layer.prepare, layer.write, layer.read):
                for chunk in chunks:
                    phase(chunk)
        sampled = [self._sample(chunk) for chunk in chunks]
        for layer in self.layers:
            for chunk in chunks:
                layer.commit(chunk)
        touched = {chunk.sequence.name: chunk.sequence.touched - {0} for chunk in chunks}
        result = ModelRunnerOutput(req_ids=list(touched), sampled_token_ids=sampled)
        if saved := [block for chunk in chunks for _, block in chunk.checkpoints.values()]:
            others = set().union(*touched.values())
            assert len(set(saved) - others) == len(saved), "a checkpoint overwrites a block in use"
            touched["the step's checkpoints"] = set(saved)
        return result, touched

    def duplicates(self, step):
        """The blocks that the step's remaps are about to take out of the rows."""
        return {
            block
            for name, group, column, blocks in remaps.to_apply(step)
            for block in self._sequences[name].rows[group][column : column + len(blocks)]
        }

    def apply_ops(self, step):
        for block in step.new_block_ids_to_zero or ():
            self.memory.zero(block)
        if copies := step.kv_cache_block_copies:
            sources, destinations = zip(*copies, strict=True)
            assert not set(sources) & set(destinations), "a GPU makes the copies all at once"
            for source, destination in copies:
                self.memory.copy(source, destination)

    def load(self, request, rows, start, end):
        """What a connector does. Returns the blocks that it wrote."""
        prefixes = self._prefixes(request.request_id, request.all_token_ids)
        sequence = Sequence(request.request_id, rows, prefixes, 0, end)
        for layer in self.layers:
            layer.load(sequence, start, end)
        return sequence.touched - {0}

    def _prefixes(self, name, tokens):
        return fingerprints(tokens, empty_prefix(self.versions.get(name, 0)))

    def _update(self, step):
        for name in step.finished_req_ids | step.preempted_req_ids:
            self._sequences.pop(name, None)
        for new in step.scheduled_new_reqs:
            self._sequences[new.req_id] = Sequence(
                new.req_id,
                [list(row) for row in new.block_ids],
                self._prefixes(new.req_id, new.prefill_token_ids),
                num_prompt_tokens=len(new.prompt_token_ids),
                num_computed=new.num_computed_tokens,
                first_computed=new.num_computed_tokens,
                replayed=range(
                    new.replay_start, new.replay_start and new.replay_start + self._replay
                ),
            )
        for name, group, column, blocks in remaps.to_apply(step):
            assert step.total_num_scheduled_tokens, "a GPU may not have made this step's writes"
            assert all(new.req_id != name for new in step.scheduled_new_reqs)
            row = self._sequences[name].rows[group]
            assert column + len(blocks) <= len(row), "a remap overlaps the step's own writes"
            row[column : column + len(blocks)] = blocks
        cached = step.scheduled_cached_reqs
        for name, added in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for row, blocks in zip(self._sequences[name].rows, added or (), strict=False):
                row += blocks

    def _chunk(self, step, name):
        """The scheduler gives only the number of drafts. Here they are right up to some point."""
        sequence = self._sequences[name]
        sequence.touched, prefixes = set(), sequence.prefixes
        start, length = sequence.num_computed, len(prefixes) - 1
        end = start + step.num_scheduled_tokens[name]
        for _ in range(length, end):
            is_padding = start == sequence.first_computed
            is_right = not is_padding and self._rng.random() < self.chance_of_a_right_draft
            draft = next_token(prefixes[-1]) if is_right else -1
            prefixes += fingerprints([draft], prefixes[-1])[1:]
        orders = (ordered_checkpoints(step, group).get(name) for group in range(len(sequence.rows)))
        checkpoints = {group: order for group, order in enumerate(orders) if order}
        return Chunk(sequence, start, end, length, checkpoints)

    @staticmethod
    def _sample(chunk):
        sequence, sampled = chunk.sequence, []
        if chunk.end < chunk.length:
            sequence.num_computed, sequence.num_accepted = chunk.end, 1
            return sampled
        prefixes = sequence.prefixes
        for position in range(chunk.length, chunk.end + 1):
            sampled.append(next_token(prefixes[position]))
            right = fingerprints(sampled[-1:], prefixes[position])[1:]
            if prefixes[position + 1 : position + 2] != right:
                prefixes[position + 1 :] = right
                break
        sequence.num_computed, sequence.num_accepted = len(prefixes) - 2, len(sampled)
        return sampled


def _layers(scheduler, memory):
    reads_ahead = scheduler.num_hash_lookahead_tokens
    for index, group in enumerate(scheduler.kv_cache_config.kv_cache_groups):
        params, place = group.manager_config.params, (memory, index, group.block_size)
        paged = (*place, scheduler.num_lookahead_tokens, scheduler.max_model_len)
        match group.manager_cls:
            case kinds.FullAttentionManager | kinds.SinkFullAttentionManager:
                yield attention.Attention(*paged)
                if reads_ahead:
                    yield attention.Drafter(*paged, reads_ahead=reads_ahead)
            case kinds.SlidingWindowManager:
                window, is_replayed = params.sliding_window, params.bounded_replay
                is_attention = getattr(params, "same_step_hits", True)
                kind = attention.SlidingWindow if is_attention else attention.ConvolutionWindow
                yield kind(*paged, window=window, is_replayed=is_replayed)
            case kinds.DFlashSlidingWindowManager:
                yield attention.DraftWindow(*paged, window=params.sliding_window)
            case kinds.ChunkedLocalAttentionManager:
                yield attention.ChunkedLocal(*paged, chunk_size=params.attention_chunk_size)
            case kinds.RSWAManager:
                yield attention.PromptAndWindow(*paged, window=params.rswa_window)
            case kinds.CircularBufferManager:
                yield recurrent.CircularBuffer(*place)
            case kinds.MambaManager if not params.enable_prefix_caching:
                yield recurrent.FixedState(*place)
            case kinds.MambaManager:
                is_fine = scheduler.kv_cache_manager.coordinator.enable_partial_hash_hits
                is_replayed = scheduler.num_spec_tokens and not params.num_speculative_blocks
                layer = (recurrent.ReplayedState if is_replayed else recurrent.CachedState)(
                    *place,
                    hash_block_size=scheduler.hash_block_size,
                    hit_alignment=scheduler.hash_block_size if is_fine else scheduler.block_size,
                    reads_ahead=reads_ahead,
                    checkpoint_alignment=params.prefill_checkpoint_alignment,
                )
                # vLLM ends no aligned prefill with one token.
                if getattr(params, "prefill_chunk_alignment", 1) > 1:
                    layer.min_last_chunk = max(layer.min_last_chunk, 2)
                yield layer
            case other:
                raise AssertionError(f"the oracle has no layer for {other.__name__}")
