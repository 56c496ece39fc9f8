//! The heap bytes that the core holds for each cached block.

mod traffic;

use std::alloc::System;

use cap::Cap;
use traffic::{CACHES, POOL_SIZES, chain, full_cache, serve};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// One-block requests are the worst case: every node is a fork, with an entry in the index.
const REQUEST_BLOCKS: [usize; 2] = [100, 1];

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
}
