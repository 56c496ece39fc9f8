//! Clients that move in rounds, and outgrow the cache. LRU evicts just those whose turn is next.

use std::collections::VecDeque;

use fastrand::Rng;
use kvtide_core::{AllocRequest, Cache, Error, Eviction, Layout, LoadStatus, Prompt, Step, Tier};

use crate::workloads::{BLOCK_SIZE, Text};

const NUM_BLOCKS: usize = 3_000;
const NUM_ROUNDS: usize = 10;
/// The tokens that all clients together add in a round. The fifth is the first that does not fit.
const ROUND_TOKENS: usize = 40_000;

/// Starts and prefills a request, and returns its hit. It is `None` if there is no room for it.
fn start(cache: &mut Cache, name: &str, Text { chain, length }: &Text) -> Option<usize> {
    loop {
        cache.begin_step();
        let load =
            (cache.tiers()).map(|mut tiers| tiers.load(name, chain, (length - 1, *length), None));
        match load.transpose().unwrap() {
            Some(LoadStatus::NoRoom) => return None,
            Some(LoadStatus::Loading) => {}
            Some(LoadStatus::Ready) | None => {
                let hit = cache.lookup(chain, length - 1, *length).unwrap().num_tokens;
                let asked = AllocRequest {
                    step: Step::prefill(hit, *length),
                    prompt: Prompt {
                        num_tokens: *length,
                        ..Prompt::default()
                    },
                    num_reused: hit,
                    ..AllocRequest::default()
                };
                match cache.allocate(name, &asked, chain) {
                    Ok(_) => {
                        cache.publish(name, *length, chain).unwrap();
                        return Some(hit);
                    }
                    Err(Error::AwaitsCopies { .. }) => {}
                    Err(Error::OutOfBlocks { .. }) => return None,
                    Err(error) => panic!("{error}"),
                }
            }
        }
        copy(cache);
    }
}

fn copy(cache: &mut Cache) {
    if let Some(mut tiers) = cache.tiers() {
        tiers.copy_at_once().unwrap();
    }
}

/// Serves prompts that come together, as many at once as fit. Returns the tokens that they hit.
fn serve_together(cache: &mut Cache, prompts: &[Text]) -> usize {
    let named: Vec<_> = (0..)
        .map(|number: u32| number.to_string())
        .zip(prompts)
        .collect();
    for (name, prompt) in &named {
        cache
            .enqueue(name, &prompt.chain, prompt.length, 0)
            .unwrap();
    }
    let (mut running, mut num_hit) = (VecDeque::<&str>::new(), 0);
    for (name, prompt) in &named {
        num_hit += loop {
            match start(cache, name, prompt) {
                Some(hit) => break hit,
                None => cache.free(running.pop_front().unwrap()).unwrap(),
            }
        };
        running.push_back(name);
        copy(cache);
    }
    running.iter().for_each(|name| cache.free(name).unwrap());
    cache.begin_step();
    copy(cache);
    num_hit
}

/// The worst round's hits, as a share of what the cache could hold of the earlier turns.
fn worst_round(layout: &Layout, num_clients: usize, num_connections: usize, seed: u64) -> f64 {
    let rng = &mut Rng::with_seed(seed);
    let cache = &mut Cache::with_history(layout.clone(), Eviction::Adaptive);
    if let Some(mut tiers) = cache.tiers() {
        tiers.configure(8_192, Some(1), 1 << 20);
    }
    let mut clients = vec![Text::default(); num_clients];
    let round = |number: usize| {
        rng.shuffle(&mut clients);
        for client in &mut clients {
            *client = client.extended(rng, ROUND_TOKENS / num_clients);
        }
        let groups = clients.chunks(num_connections);
        let num_hit: usize = groups.map(|group| serve_together(cache, group)).sum();
        match (number * ROUND_TOKENS).min(NUM_BLOCKS * BLOCK_SIZE) {
            0 => 1.0,
            most => num_hit as f64 / most as f64,
        }
    };
    (0..NUM_ROUNDS).map(round).fold(1.0, f64::min)
}

#[track_caller]
fn assert_every_round_hits(
    share: f64,
    layout: &Layout,
    num_clients: usize,
    num_connections: usize,
) {
    let worst: Vec<_> = (100..110)
        .map(|seed| worst_round(layout, num_clients, num_connections, seed))
        .collect();
    println!("{num_clients} clients on {num_connections} connections: {worst:.2?}");
    assert!(worst.iter().all(|&hit| hit >= share));
}

#[test]
fn rounds_past_both_tiers_hit_half_of_what_those_hold() {
    let device = Layout::dense(NUM_BLOCKS / 3, BLOCK_SIZE).unwrap();
    let layout = device.with_tier(Tier::Host, NUM_BLOCKS * 2 / 3).unwrap();
    assert_every_round_hits(0.5, &layout, 20, 4);
    assert_every_round_hits(0.5, &layout, 50, 8);
}

#[test]
fn rounds_past_the_device_hit_most_of_what_it_holds() {
    let layout = Layout::dense(NUM_BLOCKS, BLOCK_SIZE).unwrap();
    assert_every_round_hits(0.65, &layout, 20, 1);
    assert_every_round_hits(0.5, &layout, 20, 4);
}
