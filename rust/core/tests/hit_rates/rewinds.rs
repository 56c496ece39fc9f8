//! An agent's next task goes back to the user's last message, and must find a checkpoint there.

use fastrand::Rng;
use kvtide_core::Eviction;

use crate::engine::{Model, new_cache, serve};
use crate::workloads::{BLOCK_SIZE, Text};

const NUM_AGENTS: usize = 4;
const NUM_TASKS: usize = 6;
const NUM_CALLS: usize = 8;
const ANSWER_TOKENS: usize = 75;
/// The tokens that open the reasoning. The history is stripped of them too.
const MARKER_TOKENS: usize = 4;

#[derive(Clone, Default)]
struct Agent {
    /// All up to the end of the user's last message.
    history: Text,
    latest: Text,
    num_turns: usize,
}

/// The share of the unchanged history that the first turns of tasks hit.
fn share_hit(model: Model, num_blocks: usize, eviction: Eviction, seed: u64) -> f64 {
    let rng = &mut Rng::with_seed(seed);
    let cache = &mut new_cache(model, num_blocks, BLOCK_SIZE, eviction);
    let (mut agents, mut num_hit, mut num_unchanged) = (vec![Agent::default(); NUM_AGENTS], 0, 0);
    for _ in 0..600 {
        let agent = &mut agents[rng.usize(..NUM_AGENTS)];
        if agent.num_turns == NUM_TASKS * (1 + NUM_CALLS) {
            *agent = Agent::default();
        }
        if agent.num_turns.is_multiple_of(1 + NUM_CALLS) {
            num_unchanged += agent.history.length;
            let num_added = rng.usize(1_400..2_200);
            agent.history = agent.history.extended(rng, num_added);
            agent.latest = agent.history.extended(rng, MARKER_TOKENS + ANSWER_TOKENS);
            num_hit += serve(cache, &agent.latest.request(ANSWER_TOKENS));
        } else {
            let num_added = rng.usize(100..300);
            agent.latest = agent.latest.extended(rng, num_added + ANSWER_TOKENS);
            serve(cache, &agent.latest.request(ANSWER_TOKENS));
        }
        agent.num_turns += 1;
    }
    num_hit as f64 / num_unchanged as f64
}

#[track_caller]
fn assert_history_is_hit(model: Model, num_blocks: usize) {
    for seed in 0..3 {
        let [lru, adaptive] = [Eviction::Lru, Eviction::Adaptive]
            .map(|eviction| share_hit(model, num_blocks, eviction, seed));
        println!("seed {seed}: LRU hits {lru:.2} of the history, and adaptive {adaptive:.2}");
        assert!(lru < 0.5, "the pool is too large to show anything");
        assert!(adaptive > 0.8);
    }
}

#[test]
fn a_window_outlasts_the_tool_calls() {
    assert_history_is_hit(Model::ManyWindows, 1_300);
}

#[test]
fn a_state_outlasts_the_tool_calls() {
    assert_history_is_hit(Model::Hybrid, 750);
}
