//! Gives an LRU cache and a plain model of it the same calls, and compares every block id.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use kvtide_core::{
    AllocRequest, BlockHash, Cache, DeferredFree, Ending, Error, Group, LayerKind, Layout, Result,
    Settings,
};
use proptest::collection::vec;
use proptest::prelude::any;

use crate::plain::PlainCache;
use crate::runner::check;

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

fn compare(block_sizes: &[usize], hash_block_size: usize) {
    let seen = RefCell::new(BTreeSet::new());
    // Each call draws its arguments from a seed of its own, so a failure shrinks to a few calls.
    let cases = (2..48_usize, vec(any::<u64>(), 0..1_200));
    check(150, cases, |(num_blocks, seeds)| {
        let mut pair = Pair::new(num_blocks, block_sizes, hash_block_size);
        for seed in seeds {
            let outcome = pair.call(seed);
            seen.borrow_mut().insert(outcome);
            pair.assert_same_state();
        }
    });
    let seen = seen.into_inner();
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
        assert!(seen.contains(outcome), "no {outcome:?} in {seen:?}");
    }
}

struct Pair {
    cache: Cache,
    plain: PlainCache,
    rng: Rng,
    hash_block_size: usize,
    chains: BTreeMap<String, Vec<BlockHash>>,
    deferred: Vec<DeferredFree>,
}

impl Pair {
    fn new(num_blocks: usize, block_sizes: &[usize], hash_block_size: usize) -> Self {
        let kind = LayerKind::FullAttention;
        let groups = block_sizes
            .iter()
            .map(|&block_size| Group::new(kind, block_size));
        Self {
            cache: Cache::new(
                Layout::new(num_blocks, groups.collect(), Settings::new(hash_block_size)).unwrap(),
            ),
            plain: PlainCache::new(num_blocks, block_sizes, hash_block_size),
            rng: Rng::with_seed(0),
            hash_block_size,
            chains: BTreeMap::new(),
            deferred: Vec::new(),
        }
    }

    /// Makes one call on both, and says what came of it.
    fn call(&mut self, seed: u64) -> &'static str {
        self.rng.seed(seed);
        let name = self.rng.usize(..5).to_string();
        let num_tokens = self.rng.usize(..=LONGEST_CHAIN * self.hash_block_size);
        let outcome = match self.rng.u8(..100) {
            0..35 => self.allocate(&name, num_tokens),
            35..60 => self.publish(&name),
            60..66 => self.withdraw(&name, num_tokens),
            66..80 => self.defer_free(&name),
            80..95 => self.finish_free(),
            95..98 => self.evict(),
            _ => same(self.cache.reset(), self.plain.reset()).map(|()| "reset"),
        };
        outcome.unwrap_or_else(|error| match error {
            Error::PrefixNotCached { .. } => "stale hit",
            Error::OutOfBlocks { .. } => "full",
            Error::BlockShared(_) => "shared",
            Error::BlocksInUse(_) => "in use",
            _ => "refused",
        })
    }

    fn allocate(&mut self, name: &str, num_tokens: usize) -> Result<&'static str> {
        let mut asked = AllocRequest::tokens(0, num_tokens);
        if !self.cache.contains(name) {
            let chain = self.random_chain();
            let hit = self.cache.lookup(&chain, num_tokens, num_tokens)?;
            let too_many = usize::from(self.rng.u8(..20) == 0);
            asked = AllocRequest::tokens(num_tokens.min(hit.num_tokens + too_many), num_tokens);
            same(
                (hit.num_tokens, hit.blocks),
                self.plain.lookup(&chain, num_tokens),
            );
            self.chains.insert(name.to_owned(), chain);
        }
        if self.rng.u8(..4) == 0 {
            asked.step.length += self.rng.usize(..=num_tokens);
            asked.must_fit = self.rng.bool();
            asked.headroom = self.rng.usize(..4);
        }
        let chain = &self.chains[name];
        let new_blocks = self.cache.allocate(name, &asked, chain);
        let new_blocks = new_blocks.map(|groups| groups.iter().map(<[_]>::to_vec).collect());
        same(new_blocks, self.plain.allocate(name, asked, chain))?;
        Ok(if asked.num_reused > 0 {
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
        Ok(if changed { "withdrawn" } else { "nothing" })
    }

    fn defer_free(&mut self, name: &str) -> Result<&'static str> {
        let ours = self
            .cache
            .defer_free(name, Ending::default())
            .map(|blocks| self.deferred.push(blocks));
        same(ours, self.plain.defer_free(name)).map(|()| "deferred")
    }

    fn finish_free(&mut self) -> Result<&'static str> {
        let Some(index) = self.rng.choice(0..self.deferred.len()) else {
            return Ok("nothing");
        };
        self.cache.finish_free(self.deferred.remove(index));
        self.plain.finish_free(index);
        Ok("freed")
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
        assert_eq!(cache.usage().evictable, plain.evictable.len());
        assert_eq!(
            cache.usage().free(),
            plain.evictable.len() + plain.empty.len()
        );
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
