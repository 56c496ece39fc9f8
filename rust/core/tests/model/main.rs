//! Property tests that compare the cache with models of it. A failure shrinks to a few calls.

mod device;
mod engine;
mod lru;
mod plain;
mod runner;
mod whole;
