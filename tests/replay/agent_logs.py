"""`make test-long`: agents on a real server of two ranks, through its other two chat APIs.

Their logs must replay to the tokens that the server counted, and its recordings must show what a
change of rank cost.
"""

import json

import pytest
from transformers import AutoTokenizer

from kvtide.cli import main
from support.chat import HANDBOOK, MODEL
from support.elastic_server import eventually
from support.local_server import vllm_serve

# The model's own template has no place for tools, calls or reasoning.
TEMPLATE = (
    "{{ (tools or []) | tojson }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.reasoning }}{{ message.content or '' }}{% for call in message.tool_calls or [] %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}}
NUM_TURNS = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "tokenizer")
    (folder / "recordings").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(folder):
    options = {"record": str(folder / "recordings" / "trace.jsonl")}
    flags = f"""{MODEL} --served-model-name m --tokenizer {folder / "tokenizer"} --load-format dummy
        --hf-overrides {{"num_hidden_layers":1}} --max-model-len 2048 --block-size 16
        --num-gpu-blocks-override 1024 --enforce-eager --enable-prompt-tokens-details
        --enable-auto-tool-choice --tool-call-parser hermes --data-parallel-size 2
        --data-parallel-coordinator-startup-timeout-seconds 600
        --api-server-count 1 --distributed-executor-backend uni --kv-cache-backend kvtide"""
    arguments = [*flags.split(), "--kv-cache-backend-config", json.dumps(options)]
    variables = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with vllm_serve(arguments, folder / "log", variables=variables) as client:
        yield client


@pytest.fixture
def replay(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["replay", *map(str, arguments), "--sizes", "16k", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def post(server, route, body, rank=0):
    headers = {"X-data-parallel-rank": str(rank)}
    reply = server.post(route, json={"model": "m", **body}, headers=headers)
    assert reply.is_success, reply.text
    return {"request": body, "response": reply.json()}


def test_recordings_show_what_a_change_of_rank_cost(server, folder, replay):
    for turn in range(1, NUM_TURNS + 1):
        post(server, "/v1/completions", {"prompt": [7] * 160 * turn, "max_tokens": 1}, turn % 2)
    files = list((folder / "recordings").iterdir())
    eventually(lambda: sum(file.read_text().count("hash_ids") for file in files) == NUM_TURNS)
    result = replay(folder / "recordings")
    assert (result["requests"], result["prompt_tokens"], result["warnings"]) == (
        NUM_TURNS,
        1600,
        [],
    )
    assert (result["recorded"]["hit_rate"], result["max_hit_rate"]) == (0.3, 0.6)
    assert result["recorded"]["other_rank_rate"] == pytest.approx(0.3)


def through_messages(server):
    messages = [{"role": "user", "content": "What does it cost?"}]
    for turn in range(NUM_TURNS):
        system = [f"x-anthropic-billing-header: cch={turn}", HANDBOOK, "Use the tool."]
        body = {
            "max_tokens": 1,
            "system": [{"type": "text", "text": text} for text in system],
            "tools": [{"name": "read", "input_schema": SCHEMA}],
            "messages": list(messages),
        }
        row = post(server, "/v1/messages", body)
        usage = row["response"]["usage"]
        hit, made = (usage.get(f"cache_{kind}_input_tokens", 0) for kind in ("read", "creation"))
        yield row, usage["input_tokens"] + hit + made, hit
        use = {"type": "tool_use", "id": f"t{turn}", "name": "read", "input": {"page": turn}}
        result = {"type": "tool_result", "tool_use_id": f"t{turn}", "content": HANDBOOK[:300]}
        messages += [
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "I must look."}, use],
            },
            {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]},
        ]


def through_responses(server):
    items, previous = "May I bring a dog?", None
    for turn in range(NUM_TURNS):
        body = {
            "max_output_tokens": 2,
            "instructions": HANDBOOK,
            "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}],
            "input": items,
            "previous_response_id": previous,
        }
        row = post(server, "/v1/responses", body)
        previous, usage = row["response"]["id"], row["response"]["usage"]
        yield row, usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        items = [
            {"type": "function_call", "call_id": f"c{turn}", "name": "find", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{turn}", "output": HANDBOOK[:300]},
        ]


@pytest.mark.parametrize("agent", [through_messages, through_responses])
def test_a_log_replays_to_the_tokens_that_the_server_counted(agent, server, folder, replay):
    rows, lengths, hits = zip(*agent(server), strict=True)
    (folder / "calls").write_text(json.dumps(rows))
    result = replay(folder / "calls", "--tokenizer", folder / "tokenizer")
    served, replayed = sum(hits) / sum(lengths), result["pools"][0]["adaptive"]["hit_rate"]
    print(f"{agent.__name__}: served {served:.1%}, replayed {replayed:.1%}")
    assert (result["prompt_tokens"], result["left_out"]) == (sum(lengths), {})
    assert replayed == pytest.approx(served, abs=0.02)
