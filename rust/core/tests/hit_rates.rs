//! Floors for adaptive eviction's hit rate beside LRU's, on seeded traffic. Every run is the same.
//!
//! Each workload needs one thing that the policy learns, and its floor is missed without it.

use std::collections::BTreeMap;

use fastrand::Rng;
use kvtide_core::{AllocRequest, BlockHash, Cache, Eviction, Layout};

const BLOCK_SIZE: usize = 256;

/// A kind of client. Its conversations grow by one block a turn.
#[derive(Clone, Copy)]
struct Client {
    first_blocks: usize,
    num_turns: usize,
    /// The mean number of other requests between two of its turns.
    gap: usize,
}

/// A conversation's id, and the number of blocks in its prompt.
type Request = (u64, usize);

/// About `count` requests. Whenever no turn is due, one of the clients starts a conversation.
fn traffic(rng: &mut Rng, clients: &[Client], count: usize) -> Vec<Request> {
    let mut due = BTreeMap::<usize, Request>::new();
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
    due.into_values().take(count).collect()
}

/// The percentage of blocks that hit, among the requests from `first_counted` on.
fn hit_rate(eviction: Eviction, num_blocks: usize, all: &[Request], first_counted: usize) -> f64 {
    let mut cache = Cache::with_history(Layout::dense(num_blocks, BLOCK_SIZE).unwrap(), eviction);
    let (mut num_hit, mut num_asked) = (0, 0);
    for (index, &(id, num_blocks)) in all.iter().enumerate() {
        let mut chain = vec![BlockHash::default(); num_blocks];
        Rng::with_seed(id).fill(chain.as_flattened_mut());
        let length = num_blocks * BLOCK_SIZE + 1;
        let hit = cache.lookup(&chain, length - 1, length).unwrap().num_tokens;
        (cache.allocate("request", &AllocRequest::tokens(hit, length), &chain)).unwrap();
        cache.publish("request", length, &chain).unwrap();
        cache.free("request").unwrap();
        if index >= first_counted {
            (num_hit, num_asked) = (num_hit + hit, num_asked + length);
        }
    }
    100.0 * num_hit as f64 / num_asked as f64
}

/// Asserts that adaptive eviction gains this many points over LRU in the last phase, on each seed.
#[track_caller]
fn assert_gain(points: f64, num_blocks: usize, phases: &[(&[Client], usize)]) {
    for seed in 0..3 {
        let rng = &mut Rng::with_seed(seed);
        let phases: Vec<_> = phases.iter().map(|it| traffic(rng, it.0, it.1)).collect();
        let (all, num_counted) = (phases.concat(), phases.last().unwrap().len());
        let rate = |eviction| hit_rate(eviction, num_blocks, &all, all.len() - num_counted);
        let (lru, adaptive) = (rate(Eviction::Lru), rate(Eviction::Adaptive));
        println!("seed {seed}: LRU hits {lru:.1}%, and adaptive {adaptive:.1}%");
        assert!(adaptive >= lru + points);
    }
}

const fn client(first_blocks: usize, num_turns: usize, gap: usize) -> Client {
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
    assert_gain(42.0, 300, &[(&clients, 4_000), (&clients, 3_000)]);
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
