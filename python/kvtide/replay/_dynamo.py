"""The request traces that a Dynamo front end writes.

A `request_end` event has a hash for each block of its prompt, and so reads as a row of Mooncake's.
A `request_payload` event has the same request as text, and is used only in a trace with no others.
"""

from kvtide.replay._fields import whole_number
from kvtide.replay._left_out import LeftOut, Place, UnusableError
from kvtide.replay._log import LogReader
from kvtide.replay._mooncake import MooncakeReader
from kvtide.replay._reader import Fields, Settings
from kvtide.replay._requests import MAX_PROMPT_TOKENS, Trace


class DynamoReader(MooncakeReader):
    contents = "an event of Dynamo"
    _unit_source = "trace_block_size"

    def __init__(self, settings: Settings, left_out: LeftOut) -> None:
        super().__init__(settings, left_out)
        self._payloads: list[tuple[Fields, Place]] = []
        self._has_ends = False

    @classmethod
    def recognizes(cls, fields: Fields) -> bool:
        return str(fields.get("schema")).startswith("dynamo.") or "input_sequence_hashes" in fields

    def accepts(self, fields: Fields) -> bool:
        return self.recognizes(fields) or "event_type" in fields

    def counts(self, fields: Fields) -> bool:
        kind = fields.get("event_type", "request_end")
        return kind == "request_end" or (kind == "request_payload" and not self._has_ends)

    def read(self, fields: Fields, place: Place) -> None:
        if not self.counts(fields):
            return
        if fields.get("event_type") == "request_payload":
            self._payloads.append(
                ({**fields, "timestamp": fields.get("event_time_unix_ms")}, place)
            )
            return
        self._has_ends = True
        if "input_sequence_hashes" not in fields:
            raise UnusableError("lengths only", "the request has no input_sequence_hashes")
        unit = whole_number(self._unit_source, fields.get(self._unit_source), 1, MAX_PROMPT_TOKENS)
        if self.rows and unit != self._unit:
            raise ValueError(f"its trace_block_size is {unit}, and earlier ones are {self._unit}")
        self._unit = unit
        row = {
            # The event's own times are those of the request's end.
            "timestamp": fields.get("request_received_ms", fields.get("event_time_unix_ms")),
            "input_length": fields.get("input_length"),
            "output_length": fields.get("output_tokens"),
            "hash_ids": fields["input_sequence_hashes"],
            "model": fields.get("model"),
        }
        super().read(row, place)

    def finish(self) -> Trace:
        if self._has_ends:
            return super().finish()
        log = LogReader(self.settings, self.left_out)
        for fields, place in self._payloads:
            try:
                log.read(fields, place)
            except ValueError as error:
                self.left_out.add(place, error)
        return log.finish()
