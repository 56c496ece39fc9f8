"""vLLM's `KVCacheManager` and its block pool, answered by the Rust core."""
