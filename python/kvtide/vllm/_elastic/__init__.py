"""Elastic memory: an engine maps only the KV blocks that it uses, within a shared budget.

In the engine's process the core decides which extents come and go, `controller` sends its commands
to the workers, and `engine` ties that into vLLM. Each worker has an account with its own host's
ledger (`tenant`), measures its overhead (`device`), charges and maps (`share`, `buffer`), and
answers with what it may hold. `worker` ties that into vLLM. Only `collective_rpc` joins the two
sides, so they may be on any hosts.
"""
