"""Layers that keep one state, moved between columns as vLLM's worker moves it."""

from vllm.v1.kv_cache_interface import is_mamba_prefill_checkpoint_valid

from support.oracle.memory import BadChunkError, WrongReadError
from support.vllm_releases import IS_0_35, checkpoint_in_table


class FixedState:
    """A state with no prefix caching. It stays in column 0, with one more for each draft."""

    def __init__(self, memory, group, block_size):
        self.memory, self.group, self.block_size = memory, group, block_size

    def column(self, num_tokens):
        return 0

    def prepare(self, chunk):
        """Before any layer of the step runs, so no hit can count on what the step writes."""
        sequence = chunk.sequence
        if chunk.start:
            previous = sequence.state_column.get(self.group, self.column(chunk.start))
            if not self._continues(sequence, previous, chunk.start):
                raise WrongReadError(
                    f"{sequence.name} read a wrong state for position {chunk.start} "
                    f"in group {self.group}"
                )
        sequence.state_column[self.group] = self.column(chunk.end)

    def write(self, chunk):
        ends = range(chunk.start + 1, chunk.end + 1) if chunk.is_decode else [chunk.end]
        for offset, end in enumerate(ends):
            self._put(chunk.sequence, self.column(chunk.end) + offset, end)

    def read(self, chunk):
        pass

    def commit(self, chunk):
        pass

    def load(self, sequence, start, end):
        self._put(sequence, self.column(end), end)

    def _continues(self, sequence, column, position):
        found = self._get(sequence, column + sequence.num_accepted - 1)
        return found == [sequence.prefixes[position]]

    def _get(self, sequence, column):
        sequence.touched.add(block := sequence.rows[self.group][column])
        return self.memory.read(block, self)

    def _put(self, sequence, column, position):
        sequence.touched.add(block := sequence.rows[self.group][column])
        self.memory.replace(block, self, [sequence.prefixes[position]])


class CircularBuffer(FixedState):
    """Scratch that is rebuilt at each admission, and must be left alone in between."""

    def prepare(self, chunk):
        sequence = chunk.sequence
        is_first = chunk.start == sequence.first_computed
        if not is_first and self._get(sequence, 0) != [sequence.name]:
            raise WrongReadError(f"{sequence.name} lost its buffer in group {self.group}")

    def write(self, chunk):
        self.memory.replace(chunk.sequence.rows[self.group][0], self, [chunk.sequence.name])

    def load(self, sequence, start, end):
        pass


class CachedState(FixedState):
    def __init__(self, *args, hash_block_size, hit_alignment, reads_ahead, checkpoint_alignment):
        super().__init__(*args)
        self.checks_chunks = True
        self.min_last_chunk = max(reads_ahead, 1)
        self._hit_alignment = hit_alignment
        self._hash_size, self._checkpoint_alignment = hash_block_size, checkpoint_alignment
        self._rule = (
            hash_block_size,
            self.block_size,
            checkpoint_alignment,
            hit_alignment,
            reads_ahead,
        )

    def column(self, num_tokens):
        return (num_tokens - 1) // self.block_size

    def write(self, chunk):
        super().write(chunk)
        if chunk.is_decode:
            return
        offset, column = checkpoint_in_table(chunk.start, chunk.end, *self._rule)
        if offset and chunk.sequence.rows[self.group][column]:
            self._put(chunk.sequence, column, chunk.start + offset)
        if order := chunk.checkpoints.get(self.group):
            self._save(chunk, *order)
        # From 0.36 a resumed request runs on wherever it could have had one.
        is_resumed = chunk.length > chunk.sequence.num_prompt_tokens
        is_excused = is_resumed and self._checkpoint_alignment and not IS_0_35
        if self.checks_chunks:
            self._check_shape(chunk, has_checkpoint=bool(offset or order or is_excused))

    def _save(self, chunk, offset, block):
        """A checkpoint that the scheduler has ordered, in a block outside the tables."""
        position, rule = chunk.start + offset, (self._hash_size, self._checkpoint_alignment)
        if not is_mamba_prefill_checkpoint_valid(chunk.start, chunk.end, position, *rule):
            raise BadChunkError(f"no kernel saves {position} from [{chunk.start}, {chunk.end})")
        self.memory.replace(block, self, [chunk.sequence.prefixes[position]])

    def commit(self, chunk):
        sequence = chunk.sequence
        boundary = sequence.num_computed - sequence.num_computed % self.block_size
        if chunk.is_decode and boundary > chunk.start:
            running = self.column(chunk.end)
            state = self._get(sequence, running + boundary - chunk.start - 1)
            sequence.touched.add(block := sequence.rows[self.group][self.column(boundary)])
            self.memory.replace(block, self, state[:])
            if self.column(boundary) == running:
                sequence.state_column[self.group] = running + 1 - sequence.num_accepted

    def _check_shape(self, chunk, has_checkpoint):
        """A chunk that runs past a boundary starts on one, and ends where a hit can."""
        size, is_last = self.block_size, chunk.end >= chunk.length - 1
        crossed = (chunk.start // size + 1) * size
        # No chunk can end among the last tokens, which a drafter reads ahead.
        last_allowed = chunk.length - self.min_last_chunk
        if chunk.end <= crossed or crossed > last_allowed or (is_last and has_checkpoint):
            return
        ends_well = is_last or chunk.end == last_allowed
        ends_well |= chunk.end % min(size, self._hit_alignment) == 0
        if chunk.start % size or not ends_well:
            raise BadChunkError(
                f"{chunk.sequence.name}'s chunk [{chunk.start}, {chunk.end}) runs past {crossed}"
            )


class ReplayedState(CachedState):
    """kvtide's kernels. Drafts have no blocks: the accepted ones are replayed in the next step."""

    def write(self, chunk):
        if chunk.is_decode:
            self._put(chunk.sequence, self.column(chunk.end), chunk.start + 1)
        else:
            super().write(chunk)

    def commit(self, chunk):
        sequence = chunk.sequence
        sequence.num_replayed[self.group] = sequence.num_accepted - 1
        boundary = sequence.num_computed - sequence.num_computed % self.block_size
        if chunk.is_decode and boundary > chunk.start:
            self._put(sequence, self.column(boundary), boundary)
            if self.column(boundary) == self.column(chunk.end):
                sequence.num_replayed[self.group] = 0

    def _continues(self, sequence, column, position):
        stored = position - sequence.num_replayed.get(self.group, 0)
        return self._get(sequence, column) == [sequence.prefixes[stored]]
