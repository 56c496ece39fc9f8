"""Joins `kvtide._placement` to vLLM's API servers and to the ranks behind them.

```text
vllm serve ── sharing.py: one anonymous file ──▶ each API server
                                                   │ front_end.py         ▲
                          a request, and its note  ▼                      │ a report, on each change
                                                 notes.py    a rank    reports.py
```

Only vLLM's own messages pass between an API server and a rank, so the ranks can be on any hosts.
"""
