"""Engines in processes of their own, for the ledger's tests. It imports little, to start fast.

`serve` answers calls on one account. `kill N` kills and stops busy engines at random, and
`kill-sleepers N` does so while most of them take turns to be awake.
"""

import contextlib
import json
import mmap
import os
import random
import signal
import subprocess
import sys
import time
import traceback
from importlib.util import module_from_spec, spec_from_file_location

from kvtide._native import Account

NUM_ENGINES, BUDGET = 8, 16
# Two engines with weights fit on the device, and then leave less than the budget.
SLEEPER_MIN, WEIGHTS, CAPACITY = 5, 40, 94


def usage(in_use=0, cached=0, needed=0, wanted=0, is_busy=False, is_asleep=False, may_sleep=False):
    """What `Account.poll` takes."""
    return in_use, cached, needed, wanted, is_busy, is_asleep, may_sleep


class Neighbour:
    """An `Account` in another process."""

    def __init__(self, *arguments):
        command = [sys.executable, __file__, "serve", json.dumps(arguments)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.name = json.loads(self.process.stdout.readline())

    def __getattr__(self, method):
        def call(*arguments):
            print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())

        return call

    def stop(self):
        stop(self.process.pid)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        with self.process:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]), "an engine failed"


def serve(arguments):
    account = Account(*json.loads(arguments))
    print(json.dumps(account.name), flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        if method == "poll":
            allowance = account.poll(tuple(*arguments))
            answer = {key: getattr(allowance, key) for key in dir(allowance) if key[0] != "_"}
        else:
            answer = getattr(account, method)(*arguments)
        print(json.dumps(answer), flush=True)


def churn(held, index, parent):
    """Keeps its byte of `held` at what it would really have mapped, and checks everyone's sum."""
    while os.getppid() == parent:
        account = Account("cpu", "pool", "engine", BUDGET)
        for _ in range(random.randrange(200)):
            n = random.randint(1, 4)
            if random.random() < 0.6 and account.charge(n):
                held[index] += n
                check_sums(held)
            elif n <= held[index]:
                held[index] -= n
                account.credit(n)
        held[index] = 0
        account.close()


def take_turns(held, index, parent, num_wakes):
    """Sleeps and wakes as an engine does. Its byte of `held` includes its weights."""
    account = account_type(index)("cpu", "pool", "engine", BUDGET)
    start_with(account.set_quota, SLEEPER_MIN, BUDGET, WEIGHTS, CAPACITY, WEIGHTS)
    account.lend(WEIGHTS)
    while os.getppid() == parent:
        ticket = time.time_ns() // 1000
        while not (account.can_wake() and account.try_wake(ticket)):
            account.poll(usage(is_asleep=True, may_sleep=True))
            time.sleep(0.001)
        account.leave_queue(True)
        held[index] = WEIGHTS
        check_sums(held)
        num_wakes[0] += 1
        busy = usage(wanted=8, is_busy=True, may_sleep=True)
        while not (allowance := account.poll(busy)).should_sleep_for_wake:
            follow(account, allowance.target + allowance.spare, held, index)
        held[index] = 0
        account.credit(account.mapped)
        account.lend(WEIGHTS)


def start_with(set_quota, *bounds):
    """An engine would lock the device, so that no neighbour's passing claim gets in its way."""
    while True:
        with contextlib.suppress(ValueError):
            return set_quota(*bounds)
        time.sleep(0.001)


def keep_a_cache(held, index, parent):
    """Never sleeps, and maps all that it may."""
    account = account_type(index)("cpu", "pool", "engine", BUDGET)
    start_with(account.set_quota, 0, BUDGET, 0, CAPACITY)
    while os.getppid() == parent:
        follow(account, account.poll(usage(wanted=BUDGET, is_busy=True)).target, held, index)


def account_type(index):
    """Every other engine runs the extension module that KVTIDE_TEST_RELEASE names, if it is set."""
    if index % 2 or "KVTIDE_TEST_RELEASE" not in os.environ:
        return Account
    spec = spec_from_file_location("released._native", os.environ["KVTIDE_TEST_RELEASE"])
    spec.loader.exec_module(released := module_from_spec(spec))
    return released.Account


def follow(account, target, held, index):
    if (excess := account.mapped - target) > 0:
        held[index] -= excess
        account.credit(excess)
    elif account.charge(n := random.randint(1, 4)):
        held[index] += n
        check_sums(held)
    time.sleep(random.uniform(0, 0.001))


def check_sums(held):
    # One aligned read of eight bytes sees all engines at one instant.
    everyone = list(memoryview(held).cast("Q")[0].to_bytes(8))
    assert sum(it % WEIGHTS for it in everyone) <= BUDGET, f"over budget: {everyone}"
    assert sum(everyone) <= CAPACITY, f"out of memory: {everyone}"


def kill_at_random(num_kills, has_sleepers):
    held, num_wakes = mmap.mmap(-1, NUM_ENGINES), memoryview(mmap.mmap(-1, 8)).cast("Q")
    pids = {}

    def start(index):
        parent = os.getpid()
        pids[index] = os.fork()
        if pids[index] == 0:
            try:
                if not has_sleepers:
                    churn(held, index, parent)
                elif index < 2:
                    keep_a_cache(held, index, parent)
                else:
                    take_turns(held, index, parent, num_wakes)
            except BaseException:
                traceback.print_exc()
            os._exit(1)

    def kill(index):
        # Its memory goes before its seat does, as when a process exits.
        stop(pids[index])
        held[index] = 0
        os.kill(pids[index], signal.SIGKILL)
        os.waitpid(pids.pop(index), 0)

    def check_while_all_are_stopped():
        for pid in pids.values():
            stop(pid)
        probe = Account("cpu", "pool", "probe", None)
        claimed = sum(held[:])
        in_flight = 4 * NUM_ENGINES
        assert not probe.charge(BUDGET - claimed + 1)
        probe.close()
        # Another pool shows that nobody is in doubt, or has claimed more than one charge ahead.
        probe = Account("cpu", "other", "probe", None)
        probe.set_quota(0, 2**40, 0, 1000)
        assert probe.charge(1000 - claimed - in_flight)
        probe.close()
        for pid in pids.values():
            os.kill(pid, signal.SIGCONT)

    def check_that_engines_go_on_waking():
        before, deadline = num_wakes[0], time.monotonic() + 60
        while num_wakes[0] < before + 3:
            assert time.monotonic() < deadline, "no engine wakes any more"
            time.sleep(0.001)

    try:
        for index in range(NUM_ENGINES):
            start(index)
        for number in range(num_kills):
            time.sleep(random.uniform(0, 0.004))
            index = random.randrange(NUM_ENGINES)
            kill(index)
            start(index)
            if number % 4 == 0:
                (check_that_engines_go_on_waking if has_sleepers else check_while_all_are_stopped)()
        for index in range(NUM_ENGINES):
            kill(index)
    finally:
        for pid in pids.values():
            # One that failed has been waited for already, and its id is no longer ours.
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(pid, os.WNOHANG)[0] == 0:
                    os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    else:
        kill_at_random(int(sys.argv[2]), has_sleepers=sys.argv[1] == "kill-sleepers")
