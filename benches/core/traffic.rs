//! Requests for the core's benchmarks, and a cache that they have filled.

use kvtide_core::{AllocRequest, BlockHash, Cache, Eviction, Layout};

pub const BLOCK_SIZE: usize = 16;
pub const POOL_SIZES: [usize; 4] = [10_000, 100_000, 1_000_000, 10_000_000];

pub type Build = fn(Layout) -> Cache;

/// The library's cache, and the backend's two.
pub const CACHES: [(&str, Build); 3] = [
    ("no history", Cache::new),
    ("lru", |layout| Cache::with_history(layout, Eviction::Lru)),
    ("adaptive", |layout| {
        Cache::with_history(layout, Eviction::Adaptive)
    }),
];

/// The hashes of a request that shares nothing with any other.
pub fn chain(request: u64, num_blocks: usize) -> Vec<BlockHash> {
    let mut rng = fastrand::Rng::with_seed(request);
    let mut hashes = vec![BlockHash::default(); num_blocks];
    rng.fill(hashes.as_flattened_mut());
    hashes
}

pub fn allocate(cache: &mut Cache, name: &str, chain: &[BlockHash]) {
    let asked = AllocRequest::tokens(0, chain.len() * BLOCK_SIZE);
    cache.allocate(name, &asked, chain).unwrap();
}

pub fn serve(cache: &mut Cache, chain: &[BlockHash]) {
    allocate(cache, "served", chain);
    cache.publish("served", usize::MAX, chain).unwrap();
    cache.free("served").unwrap();
}

/// A pool whose `num_blocks` usable blocks are all cached, by requests numbered from 0.
pub fn full_cache(build: Build, num_blocks: usize, request_blocks: usize) -> Cache {
    let mut cache = build(Layout::dense(num_blocks + 1, BLOCK_SIZE).unwrap());
    for request in 0..num_blocks.div_ceil(request_blocks) {
        serve(&mut cache, &chain(request as u64, request_blocks));
    }
    assert_eq!(cache.usage().evictable, num_blocks);
    cache
}
