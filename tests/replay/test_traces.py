"""Reading traces as people save them, and saying what is wrong with the rest."""

import gzip
import json

import pytest

from kvtide.replay import _reader, _rows
from kvtide.replay._geometry import Geometry
from kvtide.replay._prompts import hash_prompts
from kvtide.replay._trace import load_trace

TOKEN_KEYS = ("prompt_token_ids", "token_ids", "input_ids", "tokens", "prompt")
ROWS = [
    {"timestamp": 0, "input_length": 600, "output_length": 9, "hash_ids": [1, 2]},
    {"timestamp": 9, "input_length": 512, "output_length": 0, "hash_ids": [1]},
    {"timestamp": 10, "input_length": 1100, "output_length": 3, "hash_ids": [1, 3, 2]},
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def changed(**changes):
    return lines({**row, **{key: change(row) for key, change in changes.items()}} for row in ROWS)


def with_second(**fields):
    return lines([ROWS[0], ROWS[1] | fields, ROWS[2]])


CLEAN = lines(ROWS)


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        path = tmp_path / "trace"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return load_trace(path, **options)

    return read


def test_an_id_names_a_prefix_only_with_the_ids_before_it(read):
    first, second, third = read(CLEAN).requests
    assert [it[:2] for it in (first, second, third)] == [(600, 9), (512, 0), (1100, 3)]
    assert first.prefixes[0] == second.prefixes[0] == third.prefixes[0]
    assert len({*first.prefixes, *third.prefixes}) == 4


SAVED = {
    "gzip": gzip.compress(CLEAN.encode()),
    "joined gzips": b"".join(gzip.compress(lines([row]).encode("utf-8-sig")) for row in ROWS),
    "windows": CLEAN.replace("\n", "\r\n \r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "no last newline": CLEAN.strip(),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented rows": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "extra keys": changed(user=lambda _: {"a": [1]}, prompt=lambda _: "Hello"),
    "latin-1 in an extra key": CLEAN.replace("{", '{"user": "Zoë", ').encode("latin-1"),
    "out of order": lines(ROWS[::-1]),
    "string ids": changed(hash_ids=lambda row: [str(it) for it in row["hash_ids"]]),
    "float ids": changed(hash_ids=lambda row: [float(it) for it in row["hash_ids"]]),
    "string numbers": changed(
        timestamp=lambda row: str(row["timestamp"]),
        input_length=lambda row: f" {row['input_length']}.0",
    ),
    "no timestamps": changed(timestamp=lambda _: None),
    "nanoseconds": lines(row | {"timestamp": 10**18 + row["timestamp"]} for row in ROWS[::-1]),
    "iso times": lines(
        row | {"timestamp": f"2025-01-01T00:00:{row['timestamp']:02}Z"} for row in ROWS[::-1]
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_trace_reads_alike_however_it_was_saved(read, name):
    assert read(SAVED[name]).rows == read(CLEAN).rows


@pytest.mark.parametrize("row", [ROWS[0], {"prompt": [1] * 40}], ids=len)
@pytest.mark.parametrize(
    "other",
    [
        {"hit_length": 0},
        {"choices": ["A", "B"]},
        {"response": "Hello"},
        {"session_id": {"user": 1}},
        {"messages": 3},
        {"conversations": [{"from": "human", "value": "Hello"}]},
        {"tokens": 40},
    ],
    ids=str,
)
def test_a_key_that_means_something_else_in_another_format_changes_nothing(read, row, other):
    assert read(lines([row | other] * 2), tokenizer="unused").rows == read(lines([row] * 2)).rows


def test_max_rows_stops_the_reading(read):
    trace = read(lines(ROWS[:2]) + "broken", max_rows=2)
    assert trace.rows == read(CLEAN).rows[:2]
    assert "Only the first 2 rows" in trace.assumptions[-1]


def test_rows_of_one_moment_keep_their_order(read):
    trace = read(changed(timestamp=lambda _: 5))
    assert [request.num_tokens for request in trace.requests] == [600, 512, 1100]


@pytest.mark.parametrize("text", [CLEAN * 9, json.dumps(ROWS * 9, indent=1)])
def test_rows_may_straddle_what_is_read_at_a_time(read, monkeypatch, text):
    whole = read(text)
    for limit in range(130, 150):
        monkeypatch.setattr(_rows, "MAX_ROW_CHARACTERS", limit)
        assert read(text) == whole


@pytest.mark.parametrize(
    "row", [lambda it: it, *[lambda it, key=key: {key: it} for key in TOKEN_KEYS]]
)
def test_token_ids_share_whole_blocks(read, row):
    prompts = [[*range(10)], [*range(7), 99, 8, 9], [str(it) for it in range(10)]]
    trace = read(lines(map(row, prompts)), token_block_size=4)
    first, second, third = (request.prefixes for request in trace.requests)
    assert trace.tokens_per_id == 4
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, False]
    assert third == first


def test_a_block_inside_an_id_is_not_taken_for_the_next_id(read):
    trace = read('{"input_length": 1024, "hash_ids": [1, 256]}')
    (prompt,) = hash_prompts(trace, Geometry.dense(256))
    assert len(set(prompt.hashes)) == 4


def test_a_trace_may_list_only_whole_blocks(read):
    trace = read(changed(hash_ids=lambda row: row["hash_ids"][: row["input_length"] // 512]))
    assert [len(request.prefixes) for request in trace.requests] == [2, 1, 3]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.replace("[1]}", "[1]"), "line 2: this row is not valid JSON"),
        ("\r\n\r\n" + with_second(input_length=-1), "line 4: input_length must be .* got -1"),
        (with_second(input_length=None), "line 2: input_length .* got nothing"),
        (with_second(input_length=True), "line 2: input_length .* got True"),
        (with_second(input_length=float("nan")), "line 2: input_length .* got nan"),
        (with_second(output_length=1.5), "line 2: output_length"),
        (with_second(hash_ids="1"), "line 2: hash_ids must be a list"),
        (with_second(hash_ids=[None]), "line 2: hash_ids must hold whole numbers or strings"),
        (with_second(hash_ids=[1e30]), "line 2: hash_ids must hold"),
        (
            with_second(hash_ids=None, tokens=[1]),
            "line 2: this row has token ids .* line 1 has hash",
        ),
        (with_second(timestamp="soon\x1b[2J"), r"line 2: timestamp .* 'soon\\x1b\[2J'"),
        (with_second(input_length=513), "line 2: input_length 513 does not fit 1 hash_ids"),
        (with_second(input_length=9000), "2 of 3 rows fit, and no --tokens-per-id fits them all"),
        (json.dumps([ROWS[0], 7], indent=1), "line 11: expected an object .* got 7"),
        (json.dumps(ROWS, indent=1).replace("512,", "512"), "line 11: this row is not valid JSON"),
        ('{"prompt": "Hello"}', "line 1: it has text, .* Give --model or --tokenizer"),
        ('{"prompt": 7}', "line 1: expected an object"),
        ('{"input_length": 600, "output_length": 9}', 'line 1: it has lengths only.*"record"'),
        ("Requests\nTIME;ContextTokens;GeneratedTokens\n0;410;52\n", 'lengths only.*"record"'),
        ("input_length,hash_ids\n600,1 2\n", "it is not JSON or JSON Lines"),
        ('{"custom_id": "a", "response": {"status_code": 200}}', "line 1: .* a batch's output"),
        ('{"tokens": []}', "line 1: the length of tokens"),
        ("[1, -2]", "line 1: an id in prompt_token_ids .* got -2"),
        ('{"a":' * 100_000, "line 1: this row is nested too deeply"),
        ("timestamp,input_length\n0,600\n", "it has lengths only"),
        (gzip.compress(CLEAN.encode())[:-8] + bytes(8), "gzip data is cut short or damaged"),
        (CLEAN.encode("utf-16")[:-1], "the text is cut short"),
        (" \n", "holds no requests"),
        ("[]", "holds no requests"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_broken_trace_is_reported_with_its_file_line_and_cause(read, data, message):
    with pytest.raises(ValueError, match=f"trace'.*{message}"):
        read(data)


@pytest.mark.parametrize("unit", [1, 16, 64, 100, 1024])
@pytest.mark.parametrize("round_up", [True, False])
def test_ids_that_do_not_fit_suggest_the_tokens_per_id(read, unit, round_up):
    rows = [
        {"input_length": n, "hash_ids": [*range((n + round_up * (unit - 1)) // unit)]}
        for n in (1500, 7001, 20_000)
    ]
    with pytest.raises(ValueError, match=f"Every row fits --tokens-per-id {unit}\\."):
        read(lines(rows))
    assert read(lines(rows), tokens_per_id=unit).num_tokens == 28_501


@pytest.mark.parametrize(
    ("module", "limit", "value", "data", "message"),
    [
        (_reader, "MAX_REQUESTS", 2, CLEAN + "broken", "line 3: the limits are 2 requests"),
        (_reader, "MAX_BLOCKS", 2, CLEAN + "broken", "line 2: the limits are .* 2 ids"),
        (_rows, "MAX_ROW_CHARACTERS", 79, CLEAN, "line 3: the limit for a row is 79"),
        (_rows, "MAX_ROW_CHARACTERS", 20, CLEAN, "line 1: the limit for a row is 20"),
        (_rows, "MAX_ROW_CHARACTERS", 20, '{"a": "' + "x" * 99 + '"}', "the limit for a row"),
        (_rows, "MAX_CHARACTERS", 999, gzip.compress(b"\n" * 1000), "limit is 999 characters"),
    ],
    ids=range(6),
)
def test_limits_are_stated(read, monkeypatch, module, limit, value, data, message):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(ValueError, match=message):
        read(data)


def test_too_large_a_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "sparse").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(ValueError, match="has 2,147,483,648 bytes, and the limit is 1,073,741,824"):
        load_trace(path)
