"""The traces that `make bench TRACE=...` runs. `tests/replay` tests their reader."""

import json

import pytest

from support.workloads import first_requests


def test_only_the_requests_that_run_must_fit_the_model(tmp_path):
    rows = [
        {"input_length": 600, "output_length": 9, "hash_ids": [1, 2]},
        {"input_length": 2**18, "output_length": 1, "hash_ids": [1] * 512},
    ]
    (trace := tmp_path / "trace").write_text(json.dumps(rows))
    assert [request[:2] for request in first_requests(trace, 1)] == [(600, 9)]
    with pytest.raises(ValueError, match="262144 tokens; the limit is 262143"):
        first_requests(trace, 2)


def test_with_no_trace_the_requests_are_synthetic():
    assert len(first_requests(None, 50)) == 50
