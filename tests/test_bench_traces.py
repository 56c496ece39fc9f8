"""The traces that `make bench TRACE=...` reads."""

import gzip

import pytest

from workloads import Row, read_trace

CLEAN = (
    '{"timestamp": 0, "input_length": 600, "output_length": 9, "hash_ids": [1, 2]}\n'
    '{"timestamp": 5, "input_length": 512, "output_length": 0, "hash_ids": [1]}\n'
)


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "trace").write_bytes(data)
        return list(read_trace(tmp_path / "trace"))

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        gzip.compress(CLEAN.encode()),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("600", "600.0").replace("[1]", '["1"]').strip().encode(),
    ],
    ids=["clean", "gzip", "windows", "utf-16", "respelt"],
)
def test_a_trace_reads_alike_however_it_was_saved(read, data):
    assert read(data) == [Row(600, 9, ("1", "2")), Row(512, 0, ("1",))]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN[:-9].encode(), "line 2: expected one JSON object"),
        (CLEAN.replace("512", "513").encode(), "line 2: input_length is 513"),
        (CLEAN.replace(": 9", ": -9").encode(), "line 1: output_length must be a whole number"),
        (gzip.compress(CLEAN.encode())[:-20], "cannot read"),
    ],
)
def test_a_broken_trace_is_reported_with_its_cause(read, data, message):
    with pytest.raises(ValueError, match=message):
        read(data)
