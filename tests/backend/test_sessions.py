"""Streamed sessions: resumable requests that get further turns."""

from collections import Counter
from contextlib import nullcontext

import pytest
from vllm.v1.core.sched.interface import PauseState

from support.bare_scheduler import attention_group
from support.oracle import models
from support.oracle.engine import CheckedEngine, StallError
from support.oracle.memory import WrongReadError
from support.oracle.traffic import MODELS, Session, StreamedTraffic, random_engine

both_backends = pytest.mark.parametrize("backend", ["default", "kvtide"])

REPLAYED = [attention_group(4), models.window_group(4, 8, bounded_replay=True)]
DRAFT_WINDOW = [attention_group(4), models.draft_window_group(4, 6, 1, 3)]
# The groups and settings under which a turn's blocks are wrong for the next.
CANNOT_RESUME_IN_PLACE = {
    "EAGLE": ([attention_group(4)], {"drafts": 1, "reads_ahead": 1}),
    "MTP": ([attention_group(4)], {"drafts": 3, "reads_ahead": 3}),
    "R-SWA": ([models.prompt_and_window_group(4, 6)], {}),
    "EAGLE, replayed window": (REPLAYED, {"drafts": 1, "reads_ahead": 1}),
    "EAGLE, draft window": (DRAFT_WINDOW, {"drafts": 1, "reads_ahead": 1}),
}


def engine_for(backend, groups=None, num_blocks=128, **settings):
    return CheckedEngine(backend, num_blocks, groups, block_size=4, max_model_len=96, **settings)


@pytest.mark.parametrize("model", MODELS)
def test_random_sessions_read_only_what_a_cold_run_would(model, pytestconfig):
    seen = Counter()
    for seed in range(pytestconfig.getoption("--oracle-seeds") // 4):
        print("seed", seed)
        seen += StreamedTraffic(random_engine(model, seed)).run(300)
    assert seen["later turns"] > 10


@both_backends
@pytest.mark.parametrize("kind", CANNOT_RESUME_IN_PLACE)
def test_a_turn_does_not_resume_on_blocks_that_are_wrong_for_it(backend, kind):
    groups, settings = CANNOT_RESUME_IN_PLACE[kind]
    engine = engine_for(backend, groups, **settings)
    session = Session(engine, "session")
    engine.serve(range(25))
    with pytest.raises(WrongReadError) if backend == "default" else nullcontext():
        for prompt, max_tokens in [(range(26), 1), ([7], 16), ([8] * 20, 2), ([9], 3)]:
            session.send(list(prompt), max_tokens)
            engine.drain()
        assert engine.answers["session"] == session.expected_answer
        assert all(engine.admitted_at["session"]), "each turn starts from a hit"
        assert engine.manager.usage == 0


@pytest.mark.parametrize("groups", [None, REPLAYED, DRAFT_WINDOW, models.hybrid(4)])
def test_other_sessions_keep_their_blocks_and_compute_nothing_twice(groups):
    engine = engine_for(
        "kvtide", groups, async_scheduling=False, enable_prefix_caching=bool(groups)
    )
    session = Session(engine, "session")
    for _ in range(3):
        session.send([9] * 5, 5)
        engine.drain()
        assert engine.held_by("session")
    assert engine.admitted_at["session"] == [0, 9, 18]


@both_backends
def test_sessions_that_fill_the_pool_do_not_wait_for_each_other(backend):
    engine = engine_for(backend, num_blocks=25)
    sessions = {name: Session(engine, name) for name in "ab"}
    for name, session in sessions.items():
        session.send([ord(name)] * 44, 2)
    engine.drain()
    for session in sessions.values():
        session.send([9] * 20, 2)
        session.close()
    with pytest.raises(StallError) if backend == "default" else nullcontext():
        engine.drain()
        assert engine.answers == {name: it.expected_answer for name, it in sessions.items()}


@pytest.mark.parametrize("settings", [{}, {"drafts": 1, "reads_ahead": 1}], ids=["kept", "freed"])
def test_a_pause_waits_for_running_requests_whatever_an_idle_sessions_blocks(settings):
    engine = engine_for("kvtide", [attention_group(4)], **settings)
    Session(engine, "session").send([1] * 9, 2)
    engine.drain()
    engine.add("running", range(9), 40)
    engine.step()
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    engine.drain()
    assert len(engine.answers["running"]) == 40
