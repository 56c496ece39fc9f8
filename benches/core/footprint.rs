//! The heap bytes that the core holds for each cached block, on the device and on the host.

mod traffic;

use std::alloc::System;

use cap::Cap;
use kvtide_core::{Layout, Tier};
use traffic::{BLOCK_SIZE, Build, CACHES, POOL_SIZES, chain, full_cache, serve};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// One-block requests are the worst case: every node is a fork, with an entry in the index.
const REQUEST_BLOCKS: [usize; 2] = [100, 1];
const HOST_SIZE: usize = 1_000_000;

fn main() {
    println!(
        "{:>12}{:>12}{:>18}{:>18}",
        "cache", "pool", "request's blocks", "bytes a block"
    );
    for (name, build) in CACHES {
        for (num_blocks, request_blocks) in POOL_SIZES
            .into_iter()
            .flat_map(|size| REQUEST_BLOCKS.map(|it| (size, it)))
        {
            let before = HEAP.allocated();
            let mut cache = full_cache(build, num_blocks, request_blocks);
            // Replace every block once, so that whatever churn leaves behind is counted too.
            for request in 0..num_blocks / request_blocks {
                serve(&mut cache, &chain(!request as u64, request_blocks));
            }
            let bytes = (HEAP.allocated() - before) as f64 / cache.usage().evictable as f64;
            println!("{name:>12}{num_blocks:>12}{request_blocks:>18}{bytes:>18.1}");
        }
    }
    for (name, build) in CACHES {
        for request_blocks in REQUEST_BLOCKS {
            let bytes = bytes_per_host_block(build, HOST_SIZE, request_blocks);
            println!("{name:>12}{:>12}{request_blocks:>18}{bytes:>18.1}", "host");
        }
    }
}

/// The device is small, so that nearly all of the heap is the host tier's.
fn bytes_per_host_block(build: Build, num_blocks: usize, request_blocks: usize) -> f64 {
    let before = HEAP.allocated();
    let layout =
        Layout::dense(1_000, BLOCK_SIZE).and_then(|it| it.with_tier(Tier::Host, num_blocks));
    let mut cache = build(layout.unwrap());
    cache
        .tiers()
        .unwrap()
        .configure(request_blocks * BLOCK_SIZE / 4, None, 0);
    for request in 0..2 * num_blocks / request_blocks {
        serve(&mut cache, &chain(request as u64, request_blocks));
        cache.tiers().unwrap().copy_at_once().unwrap();
    }
    (HEAP.allocated() - before) as f64 / num_blocks as f64
}
