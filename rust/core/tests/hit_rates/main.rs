//! Adaptive eviction's hit rate beside LRU's, on seeded traffic. Every run is the same.

mod engine;
mod learning;
mod phases;
mod restarts;
mod rewinds;
mod rounds;
mod workloads;
