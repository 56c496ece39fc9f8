"""Admission under vLLM: the core chooses which waiting request starts next.

| Module | Job |
|---|---|
| `settings` | What vLLM's config and kvtide's options allow |
| `queue` | Puts the core's choice at the head of vLLM's queue |
| `skips` | Stops requests from passing one that vLLM skips for ever |
| `sharing` | Leaves room in a step beside a long prefill |
| `holding` | Whether the core may hold requests, and what the engine does while it does |
| `preemption` | Makes room for an urgent request |
"""
