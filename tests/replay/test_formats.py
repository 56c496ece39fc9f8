"""The formats that operators have, and what replay takes them to mean."""

import gzip
import json
import sys

import pytest
from transformers import AutoTokenizer

from kvtide.replay._engine import Engine
from kvtide.replay._geometry import Geometry
from kvtide.replay._prompts import hash_prompts
from kvtide.replay._trace import load_trace
from support.chat import HANDBOOK, MODEL

ANSWER = "The first boat leaves North Quay at seven in the morning. " * 4
FIRST = [{"role": "system", "content": HANDBOOK}, {"role": "user", "content": "When is the boat?"}]
SECOND = [*FIRST, {"role": "assistant", "content": ANSWER}, {"role": "user", "content": "Thanks!"}]
REPLY = {"choices": [{"message": {"role": "assistant", "content": ANSWER}}]}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture
def read(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)

    def read(*rows, **options):
        (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
        return load_trace(tmp_path / "trace", tokenizer=MODEL, **options)

    return read


def hits(trace, num_blocks=10_000, block_size=None):
    geometry = Geometry.dense(block_size or trace.tokens_per_id)
    return Engine(geometry, num_blocks, "lru").serve(hash_prompts(trace, geometry), lambda _: None)


def lengths(trace):
    return [request[:2] for request in trace.requests]


def parts(messages):
    return [it | {"content": [{"type": "text", "text": it["content"]}]} for it in messages]


def sharegpt(*turns):
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    return {
        "conversations": [{"from": speakers[it["role"]], "value": it["content"]} for it in turns]
    }


CHATS = {
    "a log of requests": [{"messages": FIRST}, {"messages": SECOND}],
    "out of order": [{"timestamp": 2, "messages": SECOND}, {"timestamp": 1, "messages": FIRST}],
    "text in parts": [{"messages": parts(FIRST)}, {"messages": SECOND}],
    "roles in capitals": [
        {"messages": [it | {"role": f" {it['role'].upper()}"} for it in FIRST]},
        {"messages": SECOND},
    ],
    "with responses": [
        {"request": {"messages": FIRST}, "response": REPLY},
        {"request": json.dumps({"messages": SECOND}), "response": None},
    ],
    "a batch": [
        {"custom_id": "a", "url": "/v1/chat/completions", "body": {"model": "m", "messages": it}}
        for it in (FIRST, SECOND)
    ],
    "with the last chunk of a stream": [
        {"messages": it, "response": {"choices": [{"delta": {}}]}} for it in (FIRST, SECOND)
    ],
    "with a text response": [{"messages": FIRST, "response": ANSWER}, {"messages": SECOND}],
    "with failures": [
        {"messages": FIRST, "response": {"status_code": 429}},
        {"messages": FIRST, "response": {"error": {"message": "overloaded"}}},
        {"messages": FIRST, "response": {"status_code": 200, "body": REPLY}, "error": None},
        {"messages": SECOND},
    ],
    "with a count of tokens": [{"messages": it, "tokens": 512} for it in (FIRST, SECOND)],
    "a developer's message": [
        {"messages": [it[0] | {"role": "developer"}, *it[1:]]} for it in (FIRST, SECOND)
    ],
    "a system prompt beside": [{"system": HANDBOOK, "messages": it[1:]} for it in (FIRST, SECOND)],
    "sharegpt with a system prompt beside": [sharegpt(*SECOND[1:]) | {"system": HANDBOOK}],
    "a conversation of messages": [{"conversation": SECOND}],
    "sharegpt": [sharegpt(SECOND[2], *SECOND), sharegpt()],
}


@pytest.mark.parametrize("name", CHATS)
def test_a_chats_second_turn_hits_the_first_and_its_answer(name, read, tokenizer):
    first, second = (
        len(tokenizer.apply_chat_template(it, add_generation_prompt=True)["input_ids"])
        for it in (FIRST, SECOND)
    )
    answer = len(tokenizer.encode(ANSWER))
    trace = read(*CHATS[name], token_block_size=1)
    assert lengths(trace) == [(first, answer + 1), (second, 0)]
    # The answer's last space joins no later token, so all of it is repeated.
    assert hits(trace) == [0, first + answer]


def test_messages_that_end_with_an_answer_are_a_conversation_unless_they_are_a_request(read):
    whole = [*SECOND, SECOND[2]]
    rows = [{"messages": whole}, {"messages": FIRST}]
    assert read(*rows).rows == read(sharegpt(*whole), sharegpt(*FIRST)).rows
    request = read({"model": "m", "messages": whole})
    assert len(request.rows) == 1
    assert "ends with the assistant's message: 1." in " ".join(request.assumptions)


def test_a_tools_result_in_sharegpt_asks_for_an_answer(read):
    speakers = ["human", "function_call", "observation", "gpt"]
    trace = read({"conversations": [{"from": it, "value": ANSWER} for it in speakers]})
    assert [num_output > 0 for _, num_output in lengths(trace)] == [True, True]


def test_reasoning_is_hit_if_the_template_keeps_it(read, tokenizer, monkeypatch):
    message = {"role": "assistant", "content": ANSWER, "reasoning_content": HANDBOOK}
    first = {"messages": FIRST, "response": {"choices": [{"message": message}]}}
    rows = [first, {"messages": [*FIRST, message, FIRST[1]]}]
    (length, num_output), _ = lengths(trace := read(*rows, token_block_size=1))
    assert num_output == len(tokenizer.encode(HANDBOOK + ANSWER)) + 1
    assert hits(trace) == [0, length]
    template = (
        "{% for it in messages %}<|im_start|>{{ it.role }}\n{{ it.reasoning }}{{ it.content }}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    monkeypatch.setattr(tokenizer, "chat_template", template)
    assert hits(read(*rows, token_block_size=1)) == [0, length + num_output - 1]


def test_an_effort_turns_thinking_on_unless_the_request_says_otherwise(
    read, tokenizer, monkeypatch
):
    monkeypatch.setattr(tokenizer, "chat_template", "a{% if enable_thinking %} b{% endif %}")
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    efforts = [{"reasoning_effort": it} for it in (None, "none", "low")]
    trace = read(*({"messages": FIRST} | it for it in [*efforts, efforts[-1] | off]))
    assert [length for length, _ in lengths(trace)] == [1, 1, 2, 1]


def test_the_report_says_when_the_template_drops_tools(read):
    trace = read({"messages": FIRST, "tools": [{"name": "f"}]})
    assert "no place for tools" in trace.assumptions[1]


def test_an_answer_after_reasoning_takes_room_and_is_not_hit(read):
    message = {"content": ANSWER, "reasoning": "Let me see."}
    response = {"choices": [{"message": message}], "usage": {"completion_tokens": 300}}
    trace = read({"messages": FIRST, "response": response}, {"messages": SECOND})
    (length, num_output), _ = lengths(trace)
    assert (num_output, hits(trace)) == (300, [0, length // 16 * 16])


def test_tools_and_their_calls_go_through_the_template(read, tokenizer, monkeypatch):
    template = (
        "{{ tools | tojson }}{% for it in messages %}<|im_start|>{{ it.role }}\n{{ it.content }}"
        "{% for call in it.tool_calls or [] %}{{ call.function.arguments.city }}{% endfor %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    monkeypatch.setattr(tokenizer, "chat_template", template)
    function = {"name": "f", "arguments": '{"city": "North Quay"}'}
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}
    rows = [
        {"messages": messages, "tools": [{"name": name}]}
        for messages, name in [(FIRST, "f"), ([*FIRST, call], "f"), (FIRST, "g")]
    ]
    trace = read(*rows, token_block_size=1)
    length, num_output = lengths(trace)[0]
    assert num_output == len(tokenizer.encode("North Quay")) + 1
    assert hits(trace)[1] == length + num_output - 1
    assert hits(trace)[2] < 9


def test_a_bench_prompt_gets_the_chat_template_and_a_completion_does_not(read, tokenizer):
    as_chat = read({"messages": [{"role": "user", "content": HANDBOOK}], "output_length": 20})
    assert read({"prompt": HANDBOOK, "output_tokens": 20}).rows == as_chat.rows
    ids = tokenizer.encode(HANDBOOK)
    as_ids = read({"model": "m", "prompt": [ids, ids[:9]]})
    assert lengths(as_ids) == [(len(ids), 0), (9, 0)]
    assert read({"model": "m", "prompt": [HANDBOOK, tokenizer.decode(ids[:9])]}).rows == as_ids.rows


@pytest.mark.parametrize("key", ["cache_salt", "model"])
@pytest.mark.parametrize(
    "row", [{"prompt": [*range(513)]}, {"input_length": 513, "hash_ids": [1, 2]}], ids=len
)
def test_tenants_share_no_prefix(key, row, read):
    tenants = [row | {key: it} for it in ("a", "b", 7, "7", "", None)]
    assert hits(read(*tenants, row | {"extra_body": {key: "a"}})) == [0, 0, 0, 512, 0, 512, 512]


def test_conversations_of_two_tenants_share_no_prefix(read):
    rows = [sharegpt(*FIRST) | {"cache_salt": it} for it in ({"id": 1}, {"id": 2}, {"id": 1})]
    assert [it > 0 for it in hits(read(*rows))] == [False, False, True]


def test_an_answer_and_a_concurrent_request_each_take_room(read):
    def rows(answer):
        prompts = [[1] * 33, [2] * 17, [3] * 17, [1] * 33]
        return [{"prompt": it, "output_length": answer * (it[0] != 1)} for it in prompts]

    assert hits(read(*rows(1)), num_blocks=6) == [0, 0, 0, 32]
    assert hits(read(*rows(40)), num_blocks=6) == [0, 0, 0, 0]
    assert hits(read(*rows(2), concurrency=3), num_blocks=6) == [0, 0, 0, 16]


def test_a_turn_waits_for_the_answer_that_it_continues(read):
    first = {"prompt": [1] * 20, "output_token_ids": [2] * 30}
    other = {"prompt": [1] * 21, "output_length": 99}
    trace = read(first, other, {"prompt": [1] * 20 + [2] * 30 + [3]}, concurrency=8)
    assert [row.span.start for row in trace.rows] == [0, 0, 31]
    assert hits(trace) == [0, 16, 48]


def session(name, first_ids, *turns):
    yield {"session_id": name, "input_length": 1100, "output_length": 500, "hash_ids": first_ids}
    for length, ids in turns:
        yield {"session_id": name, "input_length": length, "output_length": 9, "hash_ids": ids}


@pytest.mark.parametrize("key", ["delay", "timestamp"])
def test_a_sessions_later_rows_may_hold_only_the_new_tokens(key, read):
    rows = [*session("a", [1, 2, 3], (600, [7, 8]), (9, [9])), *session("b", [1, 5, 6], (9, [9]))]
    times = {"delay": [0, 20, 20, 10, 20], "timestamp": [0, 20, 40, 10, 30]}[key]
    for row, time in zip(rows, times, strict=True):
        row["timestamp" if row["input_length"] == 1100 else key] = time
    trace = read(*rows)
    assert [length for length, _ in lengths(trace)] == [1100, 1100, 2200, 1609, 2218]
    assert hits(trace, block_size=16) == [0, 512, 1584, 1584, 2208]
    assert "hold only what each turn adds" in trace.assumptions[0]


def test_a_sessions_rows_may_hold_whole_prompts(read):
    trace = read(*session("a", [1, 2, 3], (1700, [1, 2, 4, 5])))
    assert (lengths(trace)[1], hits(trace)) == ((1700, 9), [0, 1024])


def test_prompts_that_keep_growing_are_whole_though_each_starts_anew(read):
    rows = [*session("a", [1, 2, 3], (1700, [4, 5, 6, 7]), (2048, [8, 9, 10, 11]))]
    assert (read(*rows).num_tokens, hits(read(*rows))) == (4848, [0, 0, 0])
    assert [length for length, _ in lengths(read(*rows, sessions="deltas"))] == [1100, 3300, 5357]


def test_the_user_can_say_that_rows_hold_whole_prompts(read):
    assert hits(read(*session("a", [1, 2, 3], (600, [7, 8])), sessions="whole")) == [0, 0]
    with pytest.raises(ValueError, match="deltas needs rows with session_id and hash_ids"):
        read({"session_id": "a", "prompt": [1]}, sessions="deltas")


def conversation(**fields):
    def request(time, ids):
        return {"t": time, "in": 64 * len(ids) + 9, "out": 5, "hash_ids": ids, "api_time": 2.5}

    subagent = {"t": 4, "type": "subagent", "requests": [request(1, [1, 7])]}
    requests = [request(0, [1, 2]), subagent, request(10, [1, 2, 3])]
    return {"id": "a", "block_size": 64, "requests": requests, **fields}


def test_kv_cache_testers_conversations_have_ids_and_times_of_their_own(read):
    trace = read(conversation(), conversation(), concurrency=1)
    assert [row.span.start for row in trace.rows] == [0, 5, 10, 12.5, 17.5, 22.5]
    assert hits(trace) == [0, 64, 128] * 2
    shared = conversation(hash_id_scope="global")
    assert hits(read(shared, shared)) == [0, 128, 64, 128, 128, 192]


def test_a_folder_is_one_trace(read, tmp_path):
    (folder := tmp_path / "traces").mkdir()
    with pytest.raises(ValueError, match=r"has no \.json or \.jsonl files"):
        load_trace(folder)
    (folder / "1.json").write_text(json.dumps(conversation(), indent=2))
    (folder / "2.JSONL.gz").write_bytes(gzip.compress(json.dumps(conversation()).encode()))
    for name in ("README.md", "._1.json"):
        (folder / name).write_text("Not a trace")
    assert load_trace(folder).rows == read(conversation(), conversation()).rows
    (folder / "3.json").write_text('{"prompt": [1]}')
    with pytest.raises(ValueError, match=r"3\.json', line 1: .* line 1 of '.*1\.json' has a conv"):
        load_trace(folder)


def test_a_folders_files_are_read_by_number_and_the_others_are_named(tmp_path):
    for name, length in {"log-10.jsonl": 10, "log-2.jsonl": 2, "log.jsonl.1": 1}.items():
        (tmp_path / name).write_text(json.dumps({"prompt": [1] * length}))
    assert lengths(trace := load_trace(tmp_path)) == [(2, 0), (10, 0)]
    assert "left out: ['log.jsonl.1']" in trace.assumptions[-1]
    assert lengths(load_trace(tmp_path, max_rows=1)) == [(2, 0)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": "Hi"}, "messages must be a list"),
        ({"messages": [{"content": "Hi"}]}, "a message's role must be one of .*, got nothing"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "a part of the type 'image_url'.*\"record\"",
        ),
        ({"messages": FIRST, "chat_template_kwargs": {"messages": 1}}, "chat template refuses"),
        ({"prompt": "Zo\udceb"}, "not valid UTF-8"),
        ({"prompt": "", "model": "m"}, "the length of prompt"),
        (
            {"conversations": [{"from": "\x1b[2J", "value": "Hi"}]},
            r"speaker must be one of .*'\\x1b\[2J'",
        ),
        ({"conversations": [{"from": "human"}]}, "the value of a turn must be a text"),
        (conversation(block_size=32), "Every row fits block_size 64"),
        (conversation(hash_id_scope="file"), "hash_id_scope must be one of local, global"),
        (conversation(requests=[{"in": 9}]), "t must be a number"),
    ],
    ids=range(12),
)
def test_a_broken_row_is_reported(row, message, read):
    with pytest.raises(ValueError, match=f"trace', line 1: .*{message}"):
        read(row)


def test_a_file_cannot_bring_a_chat_template(read):
    own = {"messages": FIRST, "chat_template_kwargs": {"chat_template": "x"}}
    assert read(own).rows == read({"messages": FIRST}).rows


def test_text_needs_a_real_tokenizer(tmp_path, monkeypatch):
    (trace := tmp_path / "trace").write_text('{"prompt": "Hello"}')
    for model_type in ("gpt2", "llama", "qwen3", "gemma3_text"):
        (config := tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        with pytest.raises(ValueError, match=r"no tokenizer.*Give --tokenizer"):
            load_trace(trace, tokenizer=str(config))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match="pip install transformers"):
        load_trace(trace, tokenizer=MODEL)
