//! Floors for what adaptive eviction gains over LRU.
//!
//! Each workload needs one thing that the policy learns, and its floor is missed without it.

use std::collections::BTreeMap;

use fastrand::Rng;
use kvtide_core::{BlockHash, Eviction};

use crate::engine::{Model, Request, hit_rate, new_cache};

pub const BLOCK_SIZE: usize = 256;

/// A kind of client. Its conversations grow by one block a turn.
#[derive(Clone, Copy)]
pub struct Client {
    first_blocks: usize,
    num_turns: usize,
    /// The mean number of other requests between two of its turns.
    gap: usize,
}

/// A conversation's id, and the number of blocks in its prompt.
type Turn = (u64, usize);

/// About `count` requests. Whenever no turn is due, one of the clients starts a conversation.
pub fn traffic(rng: &mut Rng, clients: &[Client], count: usize) -> Vec<Request> {
    let mut due = BTreeMap::<usize, Turn>::new();
    for now in 0..count {
        if due.contains_key(&now) {
            continue;
        }
        let (client, id, mut time) = (clients[rng.usize(..clients.len())], rng.u64(..), now);
        for turn in 0..client.num_turns {
            time = (time..).find(|it| !due.contains_key(it)).unwrap();
            due.insert(time, (id, client.first_blocks + turn));
            time += rng.usize(client.gap * 3 / 4..=client.gap * 5 / 4);
        }
    }
    due.values().take(count).map(request).collect()
}

fn request(&(id, num_blocks): &Turn) -> Request {
    let mut chain = vec![BlockHash::default(); num_blocks];
    Rng::with_seed(id).fill(chain.as_flattened_mut());
    Request {
        chain,
        num_prompt_tokens: num_blocks * BLOCK_SIZE + 1,
        num_answer_tokens: 0,
        priority: 0,
    }
}

/// Asserts that adaptive eviction gains this many points over LRU in the last phase, on each seed.
#[track_caller]
fn assert_gain(points: f64, num_blocks: usize, phases: &[(&[Client], usize)]) {
    for seed in 0..3 {
        let rng = &mut Rng::with_seed(seed);
        let phases: Vec<_> = phases.iter().map(|it| traffic(rng, it.0, it.1)).collect();
        let rate = |eviction| {
            let cache = &mut new_cache(Model::Dense, num_blocks, BLOCK_SIZE, eviction);
            let rates: Vec<_> = phases.iter().map(|it| hit_rate(cache, it)).collect();
            rates[phases.len() - 1]
        };
        let (lru, adaptive) = (rate(Eviction::Lru), rate(Eviction::Adaptive));
        println!("seed {seed}: LRU hits {lru:.1}%, and adaptive {adaptive:.1}%");
        assert!(adaptive >= lru + points);
    }
}

pub const fn client(first_blocks: usize, num_turns: usize, gap: usize) -> Client {
    Client {
        first_blocks,
        num_turns,
        gap,
    }
}

#[test]
fn it_learns_which_prompts_come_back() {
    let clients = [client(4, 2, 100), client(24, 1, 0)];
    assert_gain(10.0, 400, &[(&clients, 1_000), (&clients, 2_000)]);
}

#[test]
fn it_tells_conversations_apart_by_their_gaps() {
    let clients = [client(8, 10, 40), client(8, 10, 600)];
    assert_gain(39.5, 300, &[(&clients, 4_000), (&clients, 3_000)]);
}

#[test]
fn it_forgets_a_workload_that_has_ended() {
    let before = [client(4, 2, 60), client(24, 1, 0)];
    let after = [client(4, 1, 0), client(4, 1, 0), client(24, 2, 60)];
    assert_gain(
        30.0,
        400,
        &[(&before, 20_000), (&after, 4_000), (&after, 2_000)],
    );
}
