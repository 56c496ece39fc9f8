//! What has been learned, carried over a restart, and the reader of it under damage.

use fastrand::Rng;
use kvtide_core::{AdmissionSettings, Cache, Eviction};
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};

use crate::engine::{Model, Request, hit_rate, new_cache, serve};
use crate::learning::{BLOCK_SIZE, client, traffic};

const ALL: usize = usize::MAX;

fn start(num_blocks: usize) -> Cache {
    let mut cache = new_cache(Model::Dense, num_blocks, BLOCK_SIZE, Eviction::Adaptive);
    cache.enable_admission(AdmissionSettings::default());
    cache
}

fn restart(learned: &[u8], num_blocks: usize) -> Cache {
    let mut cache = start(num_blocks);
    cache.import_learned(learned).unwrap();
    cache
}

/// A cache that has served `count` requests, and the 600 that come next.
fn warmed(seed: u64, count: usize) -> (Cache, Vec<Request>) {
    let clients = [client(8, 10, 40), client(8, 10, 600)];
    let mut requests = traffic(&mut Rng::with_seed(seed), &clients, count + 600);
    let (mut cache, later) = (start(300), requests.split_off(count));
    hit_rate(&mut cache, &requests);
    (cache, later)
}

fn hits(cache: &mut Cache, requests: &[Request]) -> Vec<usize> {
    requests.iter().map(|next| serve(cache, next)).collect()
}

#[test]
fn a_restarted_cache_decides_as_a_warm_one_that_has_lost_its_blocks() {
    for seed in 0..3 {
        let (mut warm, later) = warmed(seed, 3_000);
        let learned = warm.export_learned(ALL);
        let mut restarted = restart(&learned, 300);
        assert!(restarted.export_learned(ALL) == learned);
        warm.reset().unwrap();
        let expected = hits(&mut warm, &later);
        assert_eq!(hits(&mut restarted, &later), expected);
        assert_ne!(hits(&mut start(300), &later), expected);
    }
}

#[test]
fn what_was_learned_serves_a_pool_of_another_size_and_fits_a_limit() {
    let (warm, later) = warmed(0, 3_000);
    for (num_blocks, max_bytes) in [(280, ALL), (330, ALL), (300, 100_000)] {
        let learned = warm.export_learned(max_bytes);
        assert!(learned.len() <= max_bytes);
        let cold = hit_rate(&mut start(num_blocks), &later);
        let restarted = hit_rate(&mut restart(&learned, num_blocks), &later);
        println!("{num_blocks} blocks: {cold:.1}% cold, and {restarted:.1}% restarted");
        assert!(restarted > cold + 1.0);
    }
}

#[test]
fn any_cache_takes_what_any_other_has_learned() {
    let later = warmed(0, 0).1;
    let caches = || {
        [
            start(300),
            start(30_000),
            new_cache(Model::Hybrid, 300, BLOCK_SIZE, Eviction::Lru),
            Cache::new(start(300).layout().clone()),
        ]
    };
    for mut from in caches() {
        hits(&mut from, &later[..100]);
        for mut to in caches() {
            to.import_learned(&from.export_learned(ALL)).unwrap();
            hits(&mut to, &later[100..200]);
            to.check_integrity().unwrap();
        }
    }
}

#[test]
fn a_cache_that_has_served_keeps_its_own_history() {
    let (mut warm, _) = warmed(0, 10);
    assert!(warm.import_learned(&warm.export_learned(ALL)).is_err());
}

/// Overwrites a few bytes with values at the edges of what integers and floats hold, or cuts them.
fn damage(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut damaged = bytes.to_vec();
    // The hazards are most of the bytes, and all alike.
    let at = match rng.u8(..3) {
        0 => rng.usize(..160),
        1 => rng.usize(13_500..13_700),
        _ => rng.usize(..bytes.len()),
    };
    match rng.u8(..8) {
        0 => damaged.truncate(at),
        1 => damaged.insert(at, rng.u8(..)),
        2..5 => damaged[at] ^= 1 << rng.u8(..8),
        _ => {
            let end = bytes.len().min(at + rng.usize(1..=8));
            damaged[at..end].fill([0, 0x3f, 0x7f, 0xff][rng.usize(..4)]);
        }
    }
    damaged
}

#[test]
fn damaged_bytes_are_refused_and_change_nothing() {
    let (learned, rng) = (warmed(0, 60).0.export_learned(ALL), &mut Rng::with_seed(0));
    let mut cache = start(300);
    for _ in 0..2_000 {
        let damaged = damage(rng, &learned);
        assert!(damaged == learned || cache.import_learned(&damaged).is_err());
    }
    assert!(cache.export_learned(ALL) == start(300).export_learned(ALL));
}

#[test]
fn wrong_numbers_under_a_right_checksum_are_refused_or_harmless() {
    let ((warm, later), rng) = (warmed(0, 60), &mut Rng::with_seed(0));
    let (learned, untouched) = (warm.export_learned(ALL), start(300).export_learned(ALL));
    let mut num_taken = 0;
    for _ in 0..1_500 {
        let mut bytes = damage(rng, &learned[..learned.len() - SHA256_OUTPUT_LEN]);
        bytes.extend(digest(&SHA256, &bytes).as_ref());
        let mut cache = start(300);
        if cache.import_learned(&bytes).is_err() {
            assert!(cache.export_learned(ALL) == untouched);
            continue;
        }
        num_taken += 1;
        hits(&mut cache, &later[..50]);
        cache.check_integrity().unwrap();
    }
    assert!((300..1_200).contains(&num_taken), "{num_taken}");
}

/// The size is a witness of the format. If it changes, raise `VERSION` in `saved.rs`.
#[test]
fn the_version_changes_with_the_format_and_another_is_refused() {
    let mut learned = start(300).export_learned(ALL);
    assert_eq!((learned[14], learned.len()), (1, 13_653));
    learned[14] += 1;
    let error = start(300).import_learned(&learned).unwrap_err();
    assert!(error.to_string().contains("version 2"));
}
