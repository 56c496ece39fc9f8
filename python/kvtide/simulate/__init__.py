"""`kvtide simulate`: vLLM's real schedulers in virtual time, with clients that wait for answers.

No model runs. A step takes the time that `StepCosts` gives it, and the scheduler's own time counts
as hidden behind that.

```text
clients ──▶ Node ──▶ balancer ──▶ Rank: a scheduler, and a Link for its tiers' copies
              └──▶ Lockstep: when the steps of some ranks begin and end
```
"""
