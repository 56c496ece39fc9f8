"""Connects `kvtide._elastic` to vLLM: `engine` in the engine's process, `worker` in each worker's.

Only vLLM's `collective_rpc` joins the two sides, so they may be on any hosts.
"""
