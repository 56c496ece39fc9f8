"""Traffic in which the model's weights and its adapters change, with no pause and no reset."""

from itertools import count
from types import SimpleNamespace

from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

from kvtide.vllm import _install
from kvtide.vllm._patches import wrap
from kvtide.vllm._weights.loads import Loads
from support.oracle.traffic import Traffic


class Trainer:
    """Changes a `CheckedEngine`'s weights. A request's slots then bear the version on which it was
    admitted, so the checked worker catches a hit or a merge across a change."""

    def __init__(self, engine):
        self._engine, self._ids, self._versions = engine, count(1), count(1)
        self._model, self._adapters, self._numbers = 0, {}, {}
        self._loads = Loads(SimpleNamespace(list_adapters=lambda: set(self._adapters)))
        # vLLM would refuse adapters beside the oracle's smallest steps with drafts.
        engine.scheduler.lora_config = LoRAConfig(max_loras=3)
        self.changes = _install.hook_changes(engine.scheduler, engine.scheduler.reset_encoder_cache)
        wrap(engine.manager, "allocate_slots", self._allocate_slots)

    def update_model(self, keeps_cache=False):
        """Kept blocks are right by the caller's word, so the version stays."""
        self.changes.keeps_cache = keeps_cache
        self.changes.apply("an update")
        self.changes.keeps_cache = False
        self._model += not keeps_cache

    def load(self, name, in_place_of=None):
        """Loads new weights under a name, with a new id or with that of an earlier load."""
        number = in_place_of.lora_int_id if in_place_of else next(self._ids)
        lora = LoRARequest(name, number, f"/adapters/{name}")
        self._adapters[number] = next(self._versions)
        self._loads._load_adapter(lambda lora: None, lora)
        self.changes.apply_report(self._loads.take_report())
        return lora

    def _allocate_slots(self, stock, request, *args, **kwargs):
        if request.request_id not in self._engine.manager.core:
            lora = request.lora_request
            weights = self._model, lora and self._adapters.get(lora.lora_int_id)
            number = self._numbers.setdefault(weights, len(self._numbers))
            self._engine.worker.versions[request.request_id] = number
        return stock(request, *args, **kwargs)


class TrainedTraffic(Traffic):
    def __init__(self, engine):
        super().__init__(engine)
        self.trainer = Trainer(engine)
        self._loras = {name: self.trainer.load(name) for name in ("first", "second")}

    def _disturb(self):
        super()._disturb()
        rng, name = self.rng, self.rng.choice(list(self._loras))
        if rng.random() > 0.02:
            return
        change = rng.choice(["updates", "kept updates", "loads in place", "loads with a new id"])
        if "updates" in change:
            self.trainer.update_model(keeps_cache="kept" in change)
        else:
            self._loras[name] = self.trainer.load(name, "in place" in change and self._loras[name])
        self.seen[change] += bool(self.scheduler.running)

    def _step(self):
        step = super()._step()
        for new in step.scheduled_new_reqs:
            self.seen["adapter hits"] += bool(new.lora_request and new.num_computed_tokens)
            self.seen["old ids"] += new.lora_request not in (None, *self._loras.values())
        return step

    def _start(self, name, prompt, max_tokens, **fields):
        # Most requests in a row have one adapter, so that they can hit each other's blocks.
        lora = [None, *self._loras.values()][(int(name) // 16 + (self.rng.random() < 0.2)) % 3]
        return super()._start(name, prompt, max_tokens, lora_request=lora, **fields)
