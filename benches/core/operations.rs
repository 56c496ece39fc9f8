//! The time of each operation on a request of 100 blocks, in full pools of growing size.

mod traffic;

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use kvtide_core::Cache;
use traffic::{Build, CACHES, POOL_SIZES, allocate, chain, full_cache};

const REQUEST_BLOCKS: usize = 100;

/// Steady traffic: each new request displaces the oldest.
struct Traffic {
    cache: Cache,
    /// The cached requests are the `num_cached` before this one.
    next_request: u64,
    num_cached: u64,
    rng: fastrand::Rng,
}

#[derive(Clone, Copy)]
enum Operation {
    /// Of a cached request, chosen at random from the whole pool.
    LookUp,
    /// Allocating when every available block is cached.
    Evict,
    /// Allocating free blocks.
    Allocate,
    Publish,
    /// Of published blocks, which stay cached.
    Free,
}

impl Traffic {
    /// Makes every operation once, and returns their times in the order of `Operation`.
    fn cycle(&mut self) -> [Duration; 5] {
        let cache = &mut self.cache;
        let cached = self.next_request - self.rng.u64(1..=self.num_cached);
        let (old, new) = (
            chain(cached, REQUEST_BLOCKS),
            chain(self.next_request, REQUEST_BLOCKS),
        );
        self.next_request += 1;

        let (look_up, hit) = timed(|| cache.lookup(&old, usize::MAX, usize::MAX).unwrap());
        assert_eq!(hit.blocks[0].len(), REQUEST_BLOCKS);
        let (evict, ()) = timed(|| allocate(cache, "request", &new));
        cache.free("request").unwrap();
        let (allocate, ()) = timed(|| allocate(cache, "request", &new));
        let (publish, ()) = timed(|| cache.publish("request", usize::MAX, &new).unwrap());
        let (free, ()) = timed(|| cache.free("request").unwrap());
        [look_up, evict, allocate, publish, free]
    }
}

fn timed<T>(call: impl FnOnce() -> T) -> (Duration, T) {
    let start = Instant::now();
    let result = black_box(call());
    (start.elapsed(), result)
}

fn operations(criterion: &mut Criterion) {
    for (name, build) in CACHES {
        operations_of(criterion, name, build);
    }
}

fn operations_of(criterion: &mut Criterion, name: &str, build: Build) {
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Elements(REQUEST_BLOCKS as u64));
    group.warm_up_time(Duration::from_millis(500));
    group.measurement_time(Duration::from_secs(2));
    for num_blocks in POOL_SIZES {
        let num_cached = (num_blocks / REQUEST_BLOCKS) as u64;
        let mut traffic = Traffic {
            cache: full_cache(build, num_blocks, REQUEST_BLOCKS),
            next_request: num_cached,
            num_cached,
            rng: fastrand::Rng::with_seed(0),
        };
        for (name, operation) in [
            ("allocate", Operation::Allocate),
            ("free", Operation::Free),
            ("look up", Operation::LookUp),
            ("publish", Operation::Publish),
            ("evict", Operation::Evict),
        ] {
            group.bench_function(BenchmarkId::new(name, num_blocks), |bencher| {
                bencher.iter_custom(|n| (0..n).map(|_| traffic.cycle()[operation as usize]).sum());
            });
        }
    }
}

criterion_group!(benches, operations);
criterion_main!(benches);
