"""A `--worker-extension-cls` that watches a real worker from inside."""

import os
import time
from pathlib import Path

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


class HeldStores:
    """No store to the host ends until the file in the variable `RELEASE` exists."""

    def init_worker_extension(self):
        from kvtide.vllm._cpu.offloading import TorchLink

        def wait(_link):
            while not Path(os.environ["RELEASE"]).exists():
                time.sleep(0.05)

        TorchLink.wait = wait
