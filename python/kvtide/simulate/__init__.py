"""`kvtide simulate`: vLLM's real schedulers in virtual time, with clients that wait for answers.

No model runs. A step takes the time that `StepCosts` gives it, and the scheduler's own time counts
as hidden behind that.

```text
clients ──▶ Node ──▶ balancer ──▶ Rank: a scheduler, and a Link for its tiers' copies
              └──▶ Lockstep: when the steps of some ranks begin and end
```

`_plan` makes an engine of a recording or of a model, and `_traffic` makes loads of a trace.
`_compare` runs each of `_setups` under each load, on a node of its own.
"""
