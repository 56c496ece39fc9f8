//! Gives the cache and a plain model the same seeded random calls, and compares every answer.

mod plain;

use std::collections::BTreeMap;

use fastrand::Rng;
use kvtide_core::{
    BlockHash, Cache, Demand, Detached, Error, Group, LayerKind, Layout, Result, Settings,
};
use plain::PlainCache;

const SEEDS: u64 = 60;
const CALLS: usize = 600;
const LONGEST_CHAIN: usize = 12;

#[test]
fn one_group() {
    compare(&[4], 4);
}

#[test]
fn blocks_of_one_token() {
    compare(&[1], 1);
}

#[test]
fn equal_groups() {
    compare(&[3, 3], 3);
}

#[test]
fn groups_whose_blocks_rarely_end_together() {
    compare(&[4, 6], 2);
}

fn compare(block_sizes: &[usize], hash_size: usize) {
    let mut seen = BTreeMap::new();
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut pair = Pair::new(seed, block_sizes, hash_size);
        for _ in 0..CALLS {
            *seen.entry(pair.call()).or_insert(0) += 1;
            pair.assert_same_state();
        }
    }
    // A run that never reached these would prove little.
    for outcome in [
        "hit",
        "stale hit",
        "full",
        "shared",
        "in use",
        "reset",
        "withdrawn",
    ] {
        assert!(seen.contains_key(outcome), "no {outcome:?} in {seen:?}");
    }
}

struct Pair {
    cache: Cache,
    plain: PlainCache,
    rng: Rng,
    hash_size: usize,
    chains: BTreeMap<String, Vec<BlockHash>>,
    detached: Vec<Detached>,
}

impl Pair {
    fn new(seed: u64, block_sizes: &[usize], hash_size: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let num_blocks = rng.usize(2..48);
        let kind = LayerKind::FullAttention;
        let groups = block_sizes
            .iter()
            .map(|&block_size| Group::new(kind, block_size));
        Self {
            cache: Cache::new(
                Layout::new(num_blocks, groups.collect(), Settings::new(hash_size)).unwrap(),
            ),
            plain: PlainCache::new(num_blocks, block_sizes, hash_size),
            rng,
            hash_size,
            chains: BTreeMap::new(),
            detached: Vec::new(),
        }
    }

    /// Makes one call on both, and says what came of it.
    fn call(&mut self) -> &'static str {
        let name = self.rng.usize(..5).to_string();
        let num_tokens = self.rng.usize(..=LONGEST_CHAIN * self.hash_size);
        let outcome = match self.rng.u8(..100) {
            0..35 => self.allocate(&name, num_tokens),
            35..60 => self.publish(&name),
            60..66 => self.withdraw(&name, num_tokens),
            66..80 => self.detach(&name),
            80..95 => self.release(),
            95..98 => self.evict(),
            _ => same(self.cache.reset(), self.plain.reset()).map(|()| "reset"),
        };
        outcome.unwrap_or_else(|error| match error {
            Error::PrefixNotCached { .. } => "stale hit",
            Error::OutOfBlocks { .. } => "full",
            Error::BlockShared(_) => "shared",
            Error::BlocksHeld(_) => "in use",
            _ => "refused",
        })
    }

    fn allocate(&mut self, name: &str, num_tokens: usize) -> Result<&'static str> {
        let mut demand = Demand::tokens(0, num_tokens);
        if !self.cache.contains(name) {
            let chain = self.random_chain();
            let hit = self.cache.lookup(&chain, num_tokens, num_tokens)?;
            let too_many = usize::from(self.rng.u8(..20) == 0);
            demand = Demand::tokens(num_tokens.min(hit.num_tokens + too_many), num_tokens);
            same(
                (hit.num_tokens, hit.blocks),
                self.plain.lookup(&chain, num_tokens),
            );
            self.chains.insert(name.to_owned(), chain);
        }
        if self.rng.u8(..4) == 0 {
            demand.step.length += self.rng.usize(..=num_tokens);
            demand.must_fit = self.rng.bool();
            demand.headroom = self.rng.usize(..4);
        }
        let chain = &self.chains[name];
        let new_blocks = self.cache.allocate(name, &demand, chain);
        let new_blocks = new_blocks.map(|groups| groups.iter().map(<[_]>::to_vec).collect());
        same(new_blocks, self.plain.allocate(name, demand, chain))?;
        Ok(if demand.num_reused > 0 {
            "hit"
        } else {
            "allocated"
        })
    }

    fn publish(&mut self, name: &str) -> Result<&'static str> {
        let groups = self
            .cache
            .layout()
            .groups()
            .iter()
            .zip(self.cache.blocks(name)?);
        let slots = groups
            .map(|(group, blocks)| group.block_size * blocks.len())
            .min();
        let num_tokens = slots.unwrap().saturating_sub(self.rng.usize(..4));
        let chain = &self.chains[name];
        let ours = self.cache.publish(name, num_tokens, chain);
        same(ours, self.plain.publish(name, num_tokens, chain)).map(|()| "published")
    }

    fn withdraw(&mut self, name: &str, num_written: usize) -> Result<&'static str> {
        let before = self.cache.num_published(name);
        let ours = self.cache.withdraw(name, num_written);
        same(ours, self.plain.withdraw(name, num_written))?;
        let changed = self.cache.num_published(name) != before;
        Ok(if changed { "withdrawn" } else { "idle" })
    }

    fn detach(&mut self, name: &str) -> Result<&'static str> {
        let ours = self
            .cache
            .detach(name)
            .map(|blocks| self.detached.push(blocks));
        same(ours, self.plain.detach(name)).map(|()| "detached")
    }

    fn release(&mut self) -> Result<&'static str> {
        let Some(index) = self.rng.choice(0..self.detached.len()) else {
            return Ok("idle");
        };
        self.cache.release(self.detached.remove(index));
        self.plain.release(index);
        Ok("released")
    }

    fn evict(&mut self) -> Result<&'static str> {
        let num_blocks = self.cache.layout().num_blocks();
        let ids = [(); 3].map(|()| self.rng.usize(..=num_blocks));
        same(self.cache.evict(&ids), self.plain.evict(&ids)).map(|()| "evicted")
    }

    /// Each hash spells out its prefix. Most of them go the same way, so chains share and fork.
    fn random_chain(&mut self) -> Vec<BlockHash> {
        let mut hash = BlockHash::default();
        let hashes = (0..self.rng.usize(..=LONGEST_CHAIN)).map(|depth| {
            hash[depth] = 1 + self.rng.u8(..16).saturating_sub(12);
            hash
        });
        hashes.collect()
    }

    fn assert_same_state(&self) {
        let Self { cache, plain, .. } = self;
        assert_eq!(cache.check_integrity(), Ok(()));
        assert_eq!(cache.num_idle(), plain.idle.len());
        assert_eq!(cache.num_available(), plain.idle.len() + plain.free.len());
        for name in self.chains.keys() {
            let request = plain.requests.get(name);
            let blocks = request.map(|it| it.blocks.iter().map(Vec::as_slice).collect());
            assert_eq!(cache.blocks(name).ok(), blocks);
            assert_eq!(cache.num_published(name), plain.num_published(name));
        }
    }
}

#[track_caller]
fn same<T: PartialEq + std::fmt::Debug>(ours: T, plain: T) -> T {
    assert_eq!(ours, plain);
    ours
}
