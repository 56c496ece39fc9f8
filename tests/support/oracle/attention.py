"""Attention layers. Slot `p` stands for the prefix that ends with token `p`."""

from support.oracle.memory import WrongReadError


class Attention:
    """Reads every earlier token."""

    reads_ahead = 0

    def __init__(self, memory, group, block_size, num_lookahead_slots=0, max_length=None):
        self.memory, self.group, self.block_size = memory, group, block_size
        self._num_lookahead_slots, self._max_length = num_lookahead_slots, max_length

    def spans(self, chunk):
        """The positions that the chunk attends to."""
        return [(0, chunk.end)]

    def prepare(self, chunk):
        pass

    def write(self, chunk):
        self.fill(chunk.sequence, chunk.start, chunk.end)
        if self._num_lookahead_slots:
            end = min(chunk.end + self._num_lookahead_slots, self._max_length)
            first = max(chunk.end, chunk.sequence.replayed.stop)
            for slots, offset, start, stop in self._writable(chunk.sequence, first, end):
                slots[offset : offset + stop - start] = ["draft"] * (stop - start)

    def read(self, chunk):
        for start, end in self.spans(chunk):
            self.check(chunk.sequence, max(start, 0), end)

    def commit(self, chunk):
        pass

    def load(self, sequence, start, end):
        """A connector skips the null blocks."""
        for block, _, first, last in self._pieces(sequence, start, end):
            if block:
                if not self.reads_ahead:
                    self.memory.zero(block)
                self.fill(sequence, first, last)

    def fill(self, sequence, start, end):
        for slots, offset, first, last in self._writable(sequence, start, end):
            slots[offset : offset + last - first] = self._expected(sequence, first, last)

    def check(self, sequence, start, end):
        for block, offset, first, last in self._pieces(sequence, start, end):
            found = self.memory.read(block, self)[offset : offset + last - first]
            if found != (expected := self._expected(sequence, first, last)):
                num_right = next(i for i, it in enumerate(expected) if found[i : i + 1] != [it])
                raise WrongReadError(
                    f"{sequence.name} read a wrong slot for position {first + num_right} "
                    f"in group {self.group}"
                )

    def _expected(self, sequence, start, end):
        return sequence.prefixes[start + 1 + self.reads_ahead : end + 1 + self.reads_ahead]

    def _writable(self, sequence, start, end):
        for block, offset, first, last in self._pieces(sequence, start, end):
            yield self.memory.slots(block, self), offset, first, last

    def _pieces(self, sequence, start, end):
        row, size = sequence.rows[self.group], self.block_size
        while start < end:
            column, offset = divmod(start, size)
            stop = min(end, start - offset + size)
            sequence.touched.add(row[column])
            yield row[column], offset, start, stop
            start = stop


class SlidingWindow(Attention):
    def __init__(self, *args, window, is_replayed=False):
        super().__init__(*args)
        self._window, self._is_replayed = window, is_replayed

    def spans(self, chunk):
        floor = chunk.sequence.replayed.start if self._is_replayed else 0
        return [(max(chunk.start + 1 - self._window, floor), chunk.end)]


class ConvolutionWindow(SlidingWindow):
    """Reads and writes in one launch, so it may read before any other request has written."""

    def prepare(self, chunk):
        ((start, _),) = self.spans(chunk)
        self.check(chunk.sequence, max(start, 0), chunk.start)


class ChunkedLocal(Attention):
    def __init__(self, *args, chunk_size):
        super().__init__(*args)
        self._chunk_size = chunk_size

    def spans(self, chunk):
        return [(chunk.start - chunk.start % self._chunk_size, chunk.end)]


class PromptAndWindow(Attention):
    def __init__(self, *args, window):
        super().__init__(*args)
        self._window = window

    def spans(self, chunk):
        prompt = min(chunk.sequence.num_prompt_tokens, chunk.end)
        return [(0, prompt), (chunk.start + 1 - self._window, chunk.end)]


class DraftWindow(Attention):
    """Drops what it would write to the null block, and reads only to draft."""

    def __init__(self, *args, window):
        super().__init__(*args)
        self._window = window

    def spans(self, chunk):
        return []

    def commit(self, chunk):
        if chunk.end >= chunk.length:
            end = chunk.sequence.num_computed
            self.check(chunk.sequence, max(end + 1 - self._window, 0), end)

    def _writable(self, sequence, start, end):
        for block, offset, first, last in self._pieces(sequence, start, end):
            if block:
                yield self.memory.slots(block, self), offset, first, last


class Drafter(Attention):
    """A drafter's layer, whose slots depend on later tokens too. It runs after sampling."""

    def __init__(self, *args, reads_ahead):
        super().__init__(*args)
        self.reads_ahead = reads_ahead

    def write(self, chunk):
        # Requests in one step may share its blocks, as far as the known tokens go.
        self.fill(chunk.sequence, chunk.start, min(chunk.end, chunk.length - self.reads_ahead))

    def read(self, chunk):
        pass

    def commit(self, chunk):
        sequence = chunk.sequence
        end = min(sequence.num_computed, len(sequence.prefixes) - 1 - self.reads_ahead)
        self.fill(sequence, max(min(chunk.start, chunk.length - self.reads_ahead), 0), end)
        self.check(sequence, 0, end)
