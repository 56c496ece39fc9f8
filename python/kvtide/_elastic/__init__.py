"""Elastic memory: an engine maps only the KV blocks that it uses, within a shared budget.

Nothing here imports vLLM. `kvtide.vllm._elastic` connects these parts to an engine and its workers.

    engine's process                           each worker's process
    core ◀──▶ Controller ── maps, unmaps ──▶ ExtentMapper ──▶ pages
                         ◀── allowance ────   DeviceClient ◀─▶ the host's ledger ◀─▶ other engines

Engines never talk to each other. For example, engine A needs memory that engine B holds as cache:

1. A's controller tells its workers how many extents it needs, and they write that in the ledger.
2. B's controller polls its workers. They read the ledger, and answer with a lower allowance.
3. B's core evicts the blocks of its cheapest extents. Once no step can touch them, its workers
   unmap them and credit the ledger.
4. A's workers now find room in the ledger. They charge it, and map the extents that A asks for.
"""
