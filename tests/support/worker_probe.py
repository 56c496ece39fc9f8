"""A `--worker-extension-cls` that watches a real worker from inside."""

import time

from vllm.distributed.device_communicators import shm_broadcast

from kvtide.vllm import _patches
from kvtide.vllm._cache import remaps


class Probe:
    def init_worker_extension(self):
        def execute_model(stock, step):
            output, runner = stock(step), self.model_runner
            for name, group, column, blocks in remaps.to_apply(step):
                row = runner.block_tables.block_tables[group].gpu[
                    runner.req_states.req_id_to_index[name]
                ]
                assert row[column : column + len(blocks)].tolist() == blocks
                self._num_remaps += 1
            return output

        def spin(stock):
            self._last_spin = time.monotonic()
            stock()

        self._num_remaps, self._last_spin = 0, 0
        _patches.wrap(self, "execute_model", execute_model)
        _patches.wrap(shm_broadcast, "sched_yield", spin)

    def probe(self):
        return {"remaps": self._num_remaps, "rested": time.monotonic() - self._last_spin}
