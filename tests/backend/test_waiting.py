"""No request is passed for long, on vLLM's real scheduler with the checked worker."""

import random
import time
from itertools import count

import pytest
from vllm.config import KVTransferConfig, LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from support.bare_scheduler import BLOCK_BYTES
from support.oracle import transfers
from support.oracle.connector import transfer_config
from support.oracle.engine import CheckedEngine, image
from support.oracle.memory import continuation
from support.oracle.models import hybrid

STOCK = {"admission": "stock"}
# By default, vLLM's order holds beside a connector that may have what the device has lost.
REORDERS = {"options": {"max_wait_s": 600}}


def engine_for(num_blocks=2000, groups=None, options=None, **settings):
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": options}
    sizes = {"max_model_len": min(16 * num_blocks, 8192), "max_num_batched_tokens": 512}
    settings = sizes | {"max_num_seqs": 16} | settings
    return CheckedEngine("kvtide", num_blocks + 1, groups, additional_config=chosen, **settings)


def text(seed, num_tokens):
    return random.Random(seed).choices(range(1000), k=num_tokens)


class Crowd:
    """Clients that each send a new prompt as soon as their last is answered."""

    def __init__(self, engine, num_clients, num_tokens, num_output=2, **fields):
        self.engine, self.num_sent = engine, 0
        self._live, self._shape, self._fields = (
            [None] * num_clients,
            (num_tokens, num_output),
            fields,
        )

    def step(self):
        num_tokens, num_output = self._shape
        for index, request in enumerate(self._live):
            if request is None or request.is_finished():
                self.num_sent += 1
                prompt, name = text(-self.num_sent, num_tokens), f"crowd {self.num_sent}"
                self._live[index] = self.engine.add(
                    name, prompt, num_output + index, **self._fields
                )
        return self.engine.step()

    def wait_of(self, *requests):
        """The seconds until these requests all have a token."""
        began = self.engine.now
        for _ in range(3000):
            if all(request.num_output_tokens for request in requests):
                return self.engine.now - began
            self.step()
        raise AssertionError("a request starved")


def wait_beside_a_crowd(num_long, **settings):
    crowd = Crowd(engine := engine_for(**settings), 6, 120)
    for _ in range(30):
        crowd.step()
    return crowd.wait_of(*(engine.add(str(seed), text(seed, 2100), 1) for seed in range(num_long)))


# Passing


@pytest.mark.parametrize("num_long", [1, 12])
@pytest.mark.parametrize("limit", [{}, {"max_num_seqs": 4}], ids=["tokens", "slots"])
def test_long_prompts_beside_short_ones_wait_less_than_twice_as_long_as_in_order(limit, num_long):
    in_order = wait_beside_a_crowd(num_long, options=STOCK, **limit)
    assert wait_beside_a_crowd(num_long, **limit) < 2 * in_order


def test_small_requests_do_not_keep_a_large_one_from_its_memory():
    def wait(options):
        crowd = Crowd(engine := engine_for(128, options=options), 12, 40, num_output=20)
        for _ in range(30):
            crowd.step()
        return crowd.wait_of(engine.add("large", text(0, 1700), 1))

    assert wait(None) < 2 * wait(STOCK)


def test_a_number_lets_others_pass_for_that_long():
    in_order = wait_beside_a_crowd(1, options=STOCK, max_num_seqs=4)
    assert wait_beside_a_crowd(1, options={"max_wait_s": 600}, max_num_seqs=4) > 3 * in_order


def adapter(number):
    return LoRARequest(f"adapter {number}", number, f"/adapters/{number}")


@pytest.mark.parametrize("options", [None, {"max_wait_s": 0.05}], ids=["auto", "fixed"])
def test_a_request_that_lacks_an_adapters_slot_gets_it_and_others_go_on(options):
    engine = engine_for(options=options)
    engine.scheduler.lora_config = LoRAConfig(max_loras=1)
    crowd = Crowd(engine, 5, 30, num_output=10, lora_request=adapter(1))
    for _ in range(30):
        crowd.step()
    other = engine.add("other", text(0, 30), 1, lora_request=adapter(2))
    began, plain = engine.now, []
    while not other.num_output_tokens:
        assert engine.now - began < 1, "it starved"
        plain.append(engine.add(f"plain {len(plain)}", text(len(plain), 8), 1))
        crowd.step()
        assert plain[-1].num_output_tokens


def test_two_busy_adapters_share_one_slot_in_batches():
    engine = engine_for()
    engine.scheduler.lora_config = LoRAConfig(max_loras=1)
    live, names, num_tokens = {}, count(), 0
    for _ in range(600):
        for client in range(12):
            if client not in live or live[client].is_finished():
                name, lora = next(names), adapter(1 + client % 2)
                live[client] = engine.add(str(name), text(name, 8), 8 + client, lora_request=lora)
        num_tokens += len(engine.step().num_scheduled_tokens)
    assert num_tokens / 600 > 4
    assert min(int(request.request_id) for request in live.values()) > next(names) - 40


def test_a_request_that_lacks_room_for_its_image_gets_it():
    engine = engine_for(long_prefill_token_threshold=8)
    engine.add_encoder(100)
    for step in range(200):
        # Each small request starts before the last has ended, so the room never comes free.
        if step % 4 == 0:
            name = f"small {step}"
            engine.add(name, text(name, 44), 1, mm_features=[image(name, 0, 40)])
        if step == 20:
            large = engine.add("large", text(0, 94), 1, mm_features=[image("large", 0, 90)])
        engine.step()
    assert large.num_output_tokens


# Retries


def num_passing_a_second_attempt(seconds_before_abort, seed=0):
    engine = engine_for(options={"max_wait_s": 600}, max_num_seqs=1)
    engine.add("running", text(1, 20), 4)
    engine.add("first", text(0, 3000), 1)
    engine.step()
    engine.now += seconds_before_abort
    engine.scheduler.finish_requests("first", RequestStatus.FINISHED_ABORTED)
    engine.add("second", text(seed, 3000), 1)
    for name in range(2, 6):
        engine.add(str(name), text(name, 20), 1)
    engine.drain()
    return list(engine.admitted_at).index("second") - 1


def test_a_retry_after_a_time_out_is_not_passed():
    assert num_passing_a_second_attempt(30) == 0


def test_an_abort_at_once_or_of_another_prompt_gains_nothing():
    assert num_passing_a_second_attempt(0.5) == num_passing_a_second_attempt(30, seed=9) == 4


# Sharing a step


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("groups", [None, hybrid(16)], ids=["dense", "hybrid"])
def test_a_short_prefill_shares_the_next_step_and_is_answered_before_the_long_one(groups, is_async):
    engine = engine_for(groups=groups, async_scheduling=is_async)
    engine.serve(text(0, 2000))
    long = engine.add("long", text(1, 8000), 1)
    engine.step()
    engine.add("next long", text(2, 4000), 1)
    short = engine.add("short", text(0, 2000) + text(3, 8), 6)
    step = engine.step().num_scheduled_tokens
    assert step.keys() == {"long", "short"}
    assert step["long"] >= 512 * 3 // 4
    while not short.is_finished():
        engine.step()
    assert long.is_prefill_chunk
    assert "next long" not in engine.admitted_at
    assert engine.answers["short"] == continuation(short.prompt_token_ids, 6)


def test_a_short_prefill_does_not_take_the_blocks_that_the_long_one_needs():
    engine = engine_for(128)
    long = engine.add("long", text(0, 2000), 1)
    engine.step()
    short = engine.add("short", text(1, 100), 50)
    engine.drain()
    assert long.num_preemptions == short.num_preemptions == 0


def test_a_less_urgent_request_does_not_share_a_step():
    engine = engine_for(scheduling_policy="priority")
    engine.add("long", text(0, 4000), 1)
    engine.step()
    engine.add("short", text(1, 20), 1, priority=1)
    assert engine.step().num_scheduled_tokens.keys() == {"long"}


def test_a_prefill_that_needs_most_of_a_step_for_a_state_still_ends():
    sizes = {"block_size": 512, "max_num_batched_tokens": 540, "max_model_len": 8192}
    engine = engine_for(100, hybrid(512), **sizes)
    long = engine.add("long", text(0, 4000), 1)
    for step in range(30):
        engine.step()
        for index in range(2):
            engine.add(f"{step} {index}", text(f"{step} {index}", 60), 1)
    assert long.num_output_tokens


def test_a_prefill_that_needs_most_of_a_step_for_a_whole_image_still_ends():
    engine = engine_for()
    engine.add_encoder(500)
    engine.scheduler.scheduler_config.disable_chunked_mm_input = True
    long = engine.add("long", text(0, 2000), 1, mm_features=[image("whole", 600, 500)])
    for step in range(30):
        engine.step()
        engine.add(str(step), text(f"short {step}", 100), 1)
    assert long.num_output_tokens


def test_decodes_with_no_drafts_leave_a_long_prefill_its_step():
    engine = engine_for(drafts=8, max_num_seqs=64)
    for seed in range(50):
        engine.add(str(seed), text(seed, 8), 100)
    engine.step()
    long = engine.add("long", text(99, 4000), 1)
    engine.add("waiting", text(98, 4000), 1)
    for _ in range(3):
        engine.step()
        for request in engine.scheduler.running:
            request.spec_token_ids = []
    before = long.num_computed_tokens
    engine.step()
    assert long.num_computed_tokens - before > 400


# A connector's loads


def test_a_request_whose_load_has_ended_shares_the_next_step():
    engine = engine_for(kv_transfer_config=transfer_config(), **REORDERS)
    engine.serve(prompt := text(0, 1000))
    engine.scheduler.reset_prefix_cache()
    engine.scheduler.connector.offers["loaded"] = 992, True
    loaded = engine.add("loaded", prompt, 1)
    long = engine.add("long", text(1, 8000), 1)
    while not loaded.is_finished():
        engine.step()
    assert long.is_prefill_chunk


def test_beside_a_connector_that_may_have_a_prompt_it_is_not_passed_by_default():
    engine = engine_for(kv_transfer_config=transfer_config(), max_num_seqs=1)
    for length in (5000, 3000, 100):
        engine.add(str(length), text(length, length), 1)
    engine.drain()
    assert list(engine.admitted_at) == ["5000", "3000", "100"]


def test_no_request_waits_for_anothers_load():
    engine = engine_for(kv_transfer_config=transfer_config(), **REORDERS)
    engine.scheduler.connector.offers["stuck"] = 992, True
    engine.add("stuck", text(0, 1000), 1)
    engine.scheduler.schedule()
    engine.add("local", text(0, 500) + text(1, 100), 1)
    assert "local" in engine.scheduler.schedule().num_scheduled_tokens


def test_prompts_that_are_handed_over_keep_their_order():
    engine = engine_for(kv_transfer_config=transfer_config(), **REORDERS, max_num_seqs=1)
    handed_over = {"kv_transfer_params": {"do_remote_prefill": True}}
    for length in (5000, 3000, 100):
        engine.add(str(length), text(length, length), 1, xargs=handed_over)
    engine.drain()
    assert list(engine.admitted_at) == ["5000", "3000", "100"]


# vLLM's limits on KV loads


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("limit", ["max_num_inflight_kv_loads", "max_async_kv_loads_per_step"])
def test_admission_orders_the_queue_under_a_limit_on_loads(limit, policy):
    extra = {"cpu_bytes_to_use": 2000 * BLOCK_BYTES}
    fields = {"kv_role": "kv_both", "kv_connector_extra_config": extra}
    offloading = KVTransferConfig(kv_connector="OffloadingConnector", **fields)
    engine = engine_for(
        300, kv_transfer_config=offloading, scheduling_policy=policy, **{limit: 1} | REORDERS
    )
    transfers.Offloading(engine)
    # Both of vLLM's queues then have requests.
    engine.scheduler.connector.may_load_async = lambda request: request.num_prompt_tokens != 1500
    for name, length in (("long", 3000), ("medium", 1500), ("short", 500)):
        engine.add(name, text(name, length), 1)
    assert len(engine.scheduler.async_kv_waiting) == 2
    engine.drain()
    assert list(engine.admitted_at) == ["short", "medium", "long"]

    prompts = [text(seed, 700) for seed in range(12)]
    for lap in range(2):
        for seed, prompt in enumerate(prompts):
            engine.add(f"{lap} {seed}", prompt, 3)
        engine.drain()
    assert sum(engine.admitted_at[f"1 {seed}"][0] > 600 for seed in range(12)) > 8
    assert all(engine.answers[f"1 {seed}"] == continuation(prompts[seed], 3) for seed in range(12))


# Ranks that each have a scheduler


def batches_under_external_launcher(monkeypatch, clock_rate):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("RANK", "0")
    engine = engine_for(300, distributed_executor_backend="external_launcher", max_num_seqs=2)
    engine.scheduler.admission.clock = engine.manager.clock
    rng, batches = random.Random(0), []
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: clock_rate * len(batches))
        for step in range(400):
            if step % 3 == 0:
                hint = {"kvtide_ttl_s": 1} if rng.random() < 0.3 else None
                prompt = text(seed := rng.randrange(8), 1200 if seed < 4 else 100)
                engine.add(str(step), prompt + text(step, 20), 2, xargs=hint)
            batches.append(engine.step().num_scheduled_tokens)
    return batches


def test_under_external_launcher_no_batch_depends_on_the_ranks_clock(monkeypatch):
    slow, fast = (batches_under_external_launcher(monkeypatch, rate) for rate in (0.001, 5))
    assert slow == fast
