"""Connects `kvtide._elastic` to vLLM: `engine` in the engine's process, `worker` in each worker's.

In the engine's process, `workers` makes the calls, `idle` polls, `turns` queues long requests, and
`sleep` and `auto_sleep` put the engine to sleep.
Only vLLM's `collective_rpc` joins the two sides, so they may be on any hosts.
"""
