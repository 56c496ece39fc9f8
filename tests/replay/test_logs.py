"""The logs of agents and gateways: their APIs, wrappers and times, and the rows that are no use."""

import gzip
import json
import random
from datetime import UTC, datetime

import pytest
from transformers import AutoTokenizer

from kvtide.cli import main
from kvtide.replay._trace import load_trace
from support.agent_calls import ANTHROPIC_CALL, RESPONSES_CALL
from support.chat import HANDBOOK, MODEL

SYSTEM = {"role": "system", "content": HANDBOOK}
START = 1_800_000_000


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture
def read(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)

    def read(rows):
        (tmp_path / "log").write_bytes(rows if isinstance(rows, bytes) else lines(rows))
        return load_trace(tmp_path / "log", tokenizer=MODEL)

    return read


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def turns():
    """Two chats of three turns: each turn's number, its messages and its answer."""
    chats = [[], []]
    for number in range(6):
        chat, answer = chats[number % 2], f"Boat {number} leaves at seven. " * 5
        chat.append({"role": "user", "content": f"When does boat {number} leave?"})
        yield number, list(chat), answer
        chat.append({"role": "assistant", "content": answer})


def call(messages):
    return {"model": "m", "messages": [SYSTEM, *messages]}


def choices(answer):
    return {"choices": [{"message": {"role": "assistant", "content": answer}}]}


def output(answer):
    part = {"type": "output_text", "text": answer}
    return [{"type": "message", "role": "assistant", "content": [part]}]


def blocks(text):
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]


def chat_row(number, messages, answer):
    return {"timestamp": START + number, **call(messages), "response": choices(answer)}


CLEAN = [chat_row(*turn) for turn in turns()]
FORMS = {
    "anthropic": lambda number, messages, answer: {
        "timestamp": START + number,
        "request": {
            "model": "m",
            "system": blocks(f"x-anthropic-billing-header: cch={number};") + blocks(HANDBOOK),
            "messages": [message | {"content": blocks(message["content"])} for message in messages],
        },
        "response": {"type": "message", "role": "assistant", "content": blocks(answer)},
    },
    "responses": lambda number, messages, answer: {
        "request": {"model": "m", "instructions": HANDBOOK, "input": messages},
        "response": {"created_at": START + number, "output": output(answer), "error": None},
    },
    "responses that continue": lambda number, messages, answer: {
        "id": "the log's own",
        "timestamp": START + number,
        "request": {
            "model": "m",
            "instructions": HANDBOOK,
            "input": messages[-1]["content"],
            "previous_response_id": f"resp_{number - 2}" if number > 1 else None,
        },
        "response": {"id": f"resp_{number}", "output": output(answer)},
    },
    "litellm's spend logs": lambda number, messages, answer: {
        "call_type": "acompletion",
        "cache_hit": "False",
        "endTime": START + 100 - number,
        "startTime": datetime.fromtimestamp(START + number, UTC).isoformat(),
        "messages": "{}",
        "proxy_server_request": json.dumps(call(messages)),
        "response": json.dumps(choices(answer)),
    },
    "langfuse": lambda number, messages, answer: {
        "startTime": START + number,
        "model": "m",
        "input": json.dumps({"messages": [SYSTEM, *messages]}),
        "output": {"role": "assistant", "content": answer},
    },
    "elasticsearch": lambda number, messages, answer: {
        "_source": {
            "@timestamp": START + number,
            "RequestBody": json.dumps(call(messages)),
            "ResponseBody": choices(answer),
        }
    },
    "cloudwatch": lambda *turn: {"message": json.dumps(chat_row(*turn))},
    "dynamo's payloads": lambda number, messages, answer: {
        "timestamp": 100 - number,
        "event": {
            "schema": "dynamo.request.trace.v1",
            "event_type": "request_payload",
            "event_time_unix_ms": 1000 * (START + number),
            "payload": {"request": call(messages), "response": choices(answer)},
        },
    },
}


@pytest.mark.parametrize("name", FORMS)
def test_the_same_traffic_reads_alike_in_every_form_and_order(name, read):
    rows, clean = [FORMS[name](*turn) for turn in turns()], read(CLEAN)
    for order in (rows, rows[::-1], random.Random(0).sample(rows, 6)):
        trace = read(order)
        assert (trace.rows, trace.arrivals, trace.warnings) == (clean.rows, [*range(6)], [])


def test_the_events_of_a_stream_are_not_taken_for_its_answer(read):
    def stream(*events):
        return "".join(f"event: some\ndata: {json.dumps(event)}\n\n" for event in events)

    rows = [FORMS["responses that continue"](*turn) for turn in turns()]
    streamed = [
        row | {"response": stream({"delta": "B"}, {"response": row["response"]})} for row in rows
    ]
    assert read(streamed).rows == read(CLEAN).rows
    events = stream({"delta": {"text": "B"}}, {"usage": {"output_tokens": 70}}, {"type": "stop"})
    (row,) = read([CLEAN[0] | {"response": events}]).rows
    assert (row.request.num_output_tokens, row.num_known_tokens) == (70, row.request.num_tokens)


@pytest.mark.parametrize("key", ["input", "text", "text_input", "prompt"])
def test_a_whole_prompt_as_text_gets_no_second_template(key, read, tokenizer):
    def rendered(messages):
        options = {"tokenize": False, "add_generation_prompt": True}
        return tokenizer.apply_chat_template([SYSTEM, *messages], **options)

    rows = [{key: rendered(messages), "output": answer} for _, messages, answer in turns()]
    assert read(rows).rows == read([row | {"model": None} for row in CLEAN]).rows


def test_a_dataset_with_pauses_for_times_has_its_sessions_side_by_side(read):
    rows = [
        {"session_id": number % 2, "pre_gap": 0.5, "input": messages, "output_length": 9}
        for number, messages, _ in sorted(turns(), key=lambda turn: turn[0] % 2)
    ]
    trace = read(rows)
    assert ([row.span.start for row in trace.rows], trace.warnings) == ([0, 0, 10, 10, 20, 20], [])


def dynamo_event(turn, **request):
    hashes = [2**63 + number for number in range(2 * turn)]
    replay = {"trace_block_size": 64, "input_length": 128 * turn, "input_sequence_hashes": hashes}
    request = {"request_received_ms": 500 * turn, "output_tokens": 7, "replay": replay} | request
    event = {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": request}
    return {"timestamp": 9000 - turn, "event": event}


def test_dynamos_requests_are_read_once_each_and_in_order_of_arrival(read):
    tool = {"event": {"schema": "dynamo.request.trace.v1", "event_type": "tool_end"}}
    payload = FORMS["dynamo's payloads"](*next(turns()))
    ends = [dynamo_event(2), dynamo_event(1), dynamo_event(3, replay=None)]
    trace = read([payload, tool, *ends, tool, payload])
    first, second = trace.requests
    assert (first[:2], second[:2], trace.tokens_per_id) == ((128, 7), (256, 7), 64)
    assert first.prefixes == second.prefixes[:2]
    assert (trace.arrivals, trace.left_out) == ([0, 0.5], {"lengths only": 1})


# Times


def timed(times, key="timestamp"):
    """Rows whose prompts grow shorter with time, newest first."""
    return [{key: time, "prompt": [1] * (9 - number)} for number, time in enumerate(times)][::-1]


@pytest.mark.parametrize(
    "key", ["TimeStamp", "START_TIME", "startTime", "created_at", "ts", "_time", "TimeGenerated"]
)
def test_a_time_is_found_under_any_usual_key(key, read):
    rows = [
        row | {"request_time": 0.5, "expires_at": START} for row in timed([START, START + 1], key)
    ]
    assert read(rows).arrivals == [0, 1]


@pytest.mark.parametrize(
    "spell",
    [
        "%Y-%m-%dt%H:%M:%Sz",
        "%Y-%m-%d %H:%M:%S,000",
        "%Y-%m-%d %H:%M:%S.000000000 +0000 UTC",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y/%m/%d %H:%M:%S",
        "%d/%b/%Y:%H:%M:%S +0100",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%b %d, %Y @ %H:%M:%S.000",
        "%m/%d/%Y %I:%M:%S %p",
        "%d/%m/%Y %H:%M:%S",
        lambda time: int(time.timestamp() * 1e6),
        lambda time: str(int(time.timestamp()) * 10**9),
        lambda time: {"$date": time.isoformat()},
        lambda time: {"seconds": str(int(time.timestamp())), "nanos": 5},
    ],
    ids=range(14),
)
def test_a_time_is_read_in_any_usual_spelling(spell, read):
    times = [datetime(2026, 12, 31, 23, 59, 59, tzinfo=UTC), datetime(2027, 1, 1, tzinfo=UTC)]
    trace = read(timed([spell(time) if callable(spell) else f"{time:{spell}}" for time in times]))
    assert ([request.num_tokens for request in trace.requests], trace.arrivals) == ([9, 8], [0, 1])


def test_dates_that_could_be_in_either_order_are_not_guessed(read):
    assert read(timed(["01/02/2026 10:00", "01/02/2026 10:01"])).arrivals == [0, 60]
    with pytest.raises(ValueError, match="may have the day first or the month"):
        read(timed(["01/02/2026 10:00", "02/01/2026 10:00"]))


def test_rows_of_one_second_are_newest_first_if_the_log_is(read):
    trace = read(timed([START, START, START + 1]))
    assert [request.num_tokens for request in trace.requests] == [9, 8, 7]


def test_a_row_with_no_time_follows_the_row_before(read):
    trace = read(timed([START + 5, None, START]))
    assert trace.arrivals == [0, 0, 5]
    assert "no time, which follow the row before: 1" in trace.warnings[0]


def test_the_report_says_first_that_it_found_no_time(tmp_path, capsys):
    (path := tmp_path / "log").write_bytes(lines([*timed([0.9, 0.2], "time"), {"level": "INFO"}]))
    assert main(["replay", str(path)]) == 0
    no_times, left_out, result, *_ = capsys.readouterr().out.split("\n\n")
    assert no_times.startswith("No row has a time")
    assert left_out.startswith("Left out 1 of 3 rows: no prompt. At line 3,")
    assert result.startswith("log: 2 requests")


# Rows that are no use


def asking(content):
    return call([{"role": "user", "content": content}])


IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
UNUSABLE = [
    ("no text generation", {"model": "e", "input": "Hello"}),
    ("no text generation", {"model": "m", "input": ["Hello", "there"]}),
    ("no text generation", {"model": "m", "input": "Hello", "encoding_format": "float"}),
    ("no text generation", {"url": "/v1/rerank", "body": {"query": "Hello"}}),
    ("no text generation", asking("Hello") | {"call_type": "aembedding"}),
    ("images or other media", asking([{"type": "image_url", "image_url": {"url": "a.png"}}])),
    ("images or other media", asking([{"type": "tool_result", "content": [IMAGE]}])),
    ("images or other media", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}),
    ("failed", asking("Hello") | {"status": "failure"}),
    ("failed", {"status_code": "503"}),
    ("answered by the gateway", asking("Hello") | {"call_type": "acompletion", "cache_hit": True}),
    ("only counts tokens", asking("Hello") | {"path": "/v1/messages/count_tokens?beta=true"}),
    ("redacted", asking("redacted-by-litellm")),
    ("shortened", asking("Hel... (litellm_truncated skipped 9 chars) ...ere")),
    ("earlier turn missing", {"model": "m", "input": "Go on", "previous_response_id": "gone"}),
    ("no prompt", {"level": "INFO", "message": "Started"}),
    ("malformed", {"messages": []}),
    ("malformed", asking("Half an emoji: \ud83d")),
]


@pytest.mark.parametrize(("cause", "row"), UNUSABLE, ids=range(len(UNUSABLE)))
def test_an_unusable_row_is_counted_and_changes_nothing(cause, row, read):
    trace = read([row, *CLEAN[:3], row, *CLEAN[3:]])
    assert (trace.rows, trace.left_out) == (read(CLEAN).rows, {cause: 2})
    assert trace.warnings[0].startswith(f"Left out 2 of 8 rows: {cause}. At line 1, ")
    assert not any("models" in sentence for sentence in trace.assumptions)


def test_a_lone_input_is_a_question_if_its_model_answers_others(read):
    question = {"model": "m", "input": "Hello"}
    chat = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
    assert read([question, CLEAN[0]]).rows == read([chat, CLEAN[0]]).rows


def test_a_log_that_is_mostly_unusable_is_refused_with_the_cause(read):
    image, failed = UNUSABLE[5][1], UNUSABLE[8][1]
    with pytest.raises(ValueError, match=r"line 2: .*image_url.* \(images or other media: 2, of 3"):
        read([CLEAN[0], image, image])
    assert len(read([CLEAN[0], failed, failed]).rows) == 1


def test_a_missing_tokenizer_is_not_blamed_on_the_rows(tmp_path):
    rows = [{"prompt": [1]}, {"prompt": [2]}, {"instructions": "Be brief", "input": "Hello"}]
    (path := tmp_path / "log").write_bytes(lines(rows))
    with pytest.raises(ValueError, match="line 3: it has text, which needs the model's tokenizer"):
        load_trace(path)


def test_a_gateways_own_keys_in_a_message_change_nothing(read):
    rows = [call(messages) for _, messages, _ in turns()]
    marked = [{**rows[0], "messages": [SYSTEM | {"id": 7}, rows[0]["messages"][1]]}, *rows[1:]]
    assert read(marked).rows == read(rows).rows


def test_a_log_goes_on_after_lines_that_are_broken(read):
    whole = lines(CLEAN[:1])
    trace = read(whole[40:] + lines(CLEAN[:3]) + whole[:40] + b"\n" + lines(CLEAN[3:]) + b"Bye\n")
    assert (trace.rows, trace.left_out) == (read(CLEAN).rows, {"not JSON": 2, "malformed": 1})
    assert read(lines(CLEAN) + whole[:-2] + b",}").left_out == {"malformed": 1}


def test_no_value_in_any_place_ends_the_run(read):
    def places(value):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    rng, odd = random.Random(0), [None, 7, "a", [], {}, [7], [{}], {"type": []}, [{"type": {}}]]
    wrapped = [form(*next(turns())) for name, form in FORMS.items() if "dynamo" not in name]
    rows = json.loads(json.dumps([ANTHROPIC_CALL, RESPONSES_CALL] * 150 + wrapped * 20))
    for row in rows:
        holder, key = rng.choice(list(places(row)))
        holder[key] = rng.choice(odd)
    trace = read([{"prompt": [1]}] * len(rows) + rows)
    assert len(trace.rows) + sum(trace.left_out.values()) == 2 * len(rows)


IDS = [
    {"timestamp": number, "prompt": [number] * 3, "ok": True, "by": "é", "at": -1.5}
    for number in range(1, 5)
]


@pytest.mark.parametrize(
    "data",
    [lines(IDS).strip(), json.dumps(IDS).encode(), json.dumps(IDS, indent=1).encode()],
    ids=["lines", "array", "indented"],
)
def test_a_file_that_is_cut_anywhere_gives_the_rows_before_the_cut(data, read):
    whole = read(data).rows
    for end in range(data.index(b"}") + 1, len(data)):
        trace, is_between_lines = read(data[:end]), data[:end].strip().endswith(b"}")
        assert trace.rows == whole[: data[:end].count(b"}")]
        assert trace.left_out == {"cut short": 1} or (is_between_lines and data.startswith(b"{"))


@pytest.mark.parametrize("save", [lines, lambda rows: json.dumps(rows).encode()])
def test_an_archive_that_is_cut_gives_the_rows_before_the_cut(save, read):
    rng = random.Random(0)
    data = gzip.compress(save([{"prompt": rng.choices(range(999), k=20)} for _ in range(100)]))
    whole = read(data).rows
    for end, least in [(len(data) // 2, 45), (len(data) - 4, 100)]:
        trace = read(data[:end])
        assert trace.rows == whole[: max(len(trace.rows), least)]
        assert trace.left_out == {"cut short": 1}
