"""Elastic memory: an engine maps only the KV blocks that it uses, within a shared budget.

The core decides which extents come and go. `controller` asks the ledger what it may hold and sends
the core's commands to the workers, where `worker` carries them out. `engine` ties these into vLLM.
"""
