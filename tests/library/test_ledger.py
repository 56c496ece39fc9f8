import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtide._native import Account, NudgeListener, list_engines
from support import ledger_processes
from support.ledger_processes import Neighbour, usage

PLENTY = 2**50


@pytest.fixture(autouse=True)
def folder(ledger):
    return ledger


def join(name, budget=16, pool="pool", device="cpu"):
    return Account(device, pool, name, budget)


def can_charge_exactly(account, n):
    return not account.charge(n + 1) and account.charge(n)


def each_file(change):
    def damage(folder):
        for path in folder.iterdir():
            path.write_bytes(change(path.read_bytes()))

    return damage


DAMAGE = {
    "folder deleted": (shutil.rmtree, "is missing"),
    "folder moved": (lambda it: it.rename(it.with_name("moved")), "is missing"),
    "files deleted": (lambda it: [path.unlink() for path in it.iterdir()], "is missing"),
    "emptied": (each_file(lambda it: b""), "is cut short"),
    "truncated": (each_file(lambda it: it[:100]), "is cut short"),
    "numbers zeroed": (each_file(lambda it: it[:48] + bytes(128) + it[176:]), "is garbled"),
    "other version": (each_file(lambda it: it[:8] + b"\x02" + it[9:]), "format version 2"),
}


def test_the_smallest_live_budget_counts():
    a, b = join("a", None), join("b", 10)
    assert can_charge_exactly(a, 10)
    b.close()
    assert a.charge(PLENTY)
    assert not b.charge(1)


def test_pools_share_the_device_with_overheads_and_floors():
    a, b, elsewhere = join("a", None), join("b", None, pool="other"), join("c", device="GPU-1")
    assert a.device_capacity() is None
    a.set_quota(min=0, max=PLENTY, overhead=10, capacity=120)
    b.set_quota(min=5, max=PLENTY, overhead=20, capacity=100)
    assert (a.device_capacity(), b.device_capacity()) == (100, 120)
    assert can_charge_exactly(a, 65)
    assert can_charge_exactly(b, 5)
    elsewhere.set_quota(min=0, max=7, overhead=0, capacity=PLENTY)
    assert can_charge_exactly(elsewhere, 7)


def test_floors_that_do_not_fit_are_refused_with_the_numbers():
    a, b = join("a"), join("b")
    a.set_quota(10, 16, 0, PLENTY)
    with pytest.raises(ValueError, match=r"17 B \[b: 7 B, a: 10 B\].*pool 'pool' is 16 B"):
        b.set_quota(7, 16, 0, PLENTY)
    with pytest.raises(ValueError, match="cpu has 11 B for KV memory: 20 B less 9 B"):
        b.set_quota(2, 16, 9, 20)
    with pytest.raises(ValueError, match="above the max"):
        b.set_quota(2, 1, 0, PLENTY)
    assert can_charge_exactly(a, 16)


def test_a_newcomer_gets_its_floor_from_a_neighbours_cache():
    a = join("a")
    assert a.charge(16)
    b = join("b")
    b.set_quota(4, 16, 0, PLENTY)
    assert (a.target(), b.target(), b.charge(1)) == (12, 4, False)
    a.credit(4)
    assert not a.charge(1)
    assert b.charge(4)
    with pytest.raises(ValueError, match="4 are charged"):
        b.credit(5)


def test_the_engine_idle_longest_gives_first():
    a, b, c = join("a"), join("b"), join("c")
    for account in (b, a):
        assert account.charge(8)
        account.poll(usage(in_use=8, needed=8, wanted=8, is_busy=True))
        account.poll(usage(cached=8))
        time.sleep(0.005)
    c.poll(usage(needed=3, wanted=4, is_busy=True))
    assert (a.target(), b.target(), c.target()) == (8, 4, 4)


def test_holds_take_turns():
    a, b, c = join("a"), join("b"), join("c")
    assert a.charge(8)
    a.poll(usage(in_use=3, cached=5, needed=3, wanted=9, is_busy=True))
    c.lock_device(reclaim=True)
    b.lock_device(reclaim=False)
    assert (c.owns_lock(), b.owns_lock()) == (True, False)
    assert (a.is_frozen(), a.target(), a.charge(1)) == (False, 3, False)
    c.lock_device(reclaim=False)
    assert (a.is_frozen(), c.is_frozen(), c.charge(1), b.charge(1)) == (True, False, True, False)
    c.unlock_device()
    assert (b.owns_lock(), c.is_frozen()) == (True, True)
    b.unlock_device()
    assert a.charge(1)


def test_a_hold_lasts_while_its_engine_runs_and_lapses_when_it_is_stopped():
    a, elsewhere = join("a"), join("a", device="GPU-1")
    with Neighbour("cpu", "pool", "b", 16) as b, Neighbour("GPU-1", "pool", "c", 16) as c:
        b.lock_device(False)
        c.lock_device(False)
        b.stop()
        assert not a.charge(1)
        time.sleep(3.2)
        assert (a.charge(1), elsewhere.charge(1)) == (True, False)
    assert elsewhere.charge(1)


def test_a_stopped_neighbour_keeps_its_share_and_a_killed_one_loses_it():
    with Neighbour("cpu", "pool", "b", 16) as b:
        assert b.charge(4)
        b.stop()
        a = join("a")
        assert can_charge_exactly(a, 12)
    assert can_charge_exactly(a, 4)


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_never_lets_the_budget_be_exceeded(folder, kind):
    damage, problem = DAMAGE[kind]
    a = join("a")
    a.poll(usage(in_use=4, needed=4, wanted=5, is_busy=True))
    with Neighbour("cpu", "pool", "b", 16) as b:
        assert a.charge(4)
        assert b.charge(4)
        b.stop()
        damage(folder)
        assert (a.charge(1), a.target()) == (False, 4)
        a.credit(1)
        with pytest.raises(OSError, match=problem):
            join("c")
        b.resume()
        b.target()
        assert can_charge_exactly(join("c"), 9)


def test_a_live_record_without_the_extension_is_counted(folder):
    """The first release wrote such records, with a number in the field that is now unused."""
    old = join("old")
    old.set_quota(2, 16, 10, 100)
    assert old.charge(6)
    old.poll(usage(in_use=3, needed=3, wanted=9, is_busy=True))
    (record,) = folder.iterdir()
    body = bytearray(record.read_bytes()[:960] + bytes(56))
    body[168] = 1
    checksum = 0xCBF29CE484222325
    for byte in body:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    record.write_bytes(body + checksum.to_bytes(8, "little"))

    (row,), warnings = list_engines()
    assert (row["name"], row["mapped_bytes"], warnings) == ("old", 6, [])
    new = join("new")
    assert can_charge_exactly(new, 10)
    assert new.poll(usage(needed=16, wanted=16, is_busy=True)).target == 13
    other_pool = join("other", None, pool="other")
    assert can_charge_exactly(other_pool, 100 - 10 - 16)


def test_shared_accounting_file_disappears(folder):
    with Neighbour("cpu", "pool", "a", 16) as a, Neighbour("cpu", "pool", "b", 16) as b:
        assert a.charge(4)
        assert b.charge(4)
        b.close()
        assert can_charge_exactly(a, 12)
        a.credit(12)
        shutil.rmtree(folder)
        assert can_charge_exactly(a, 12)
        a.credit(12)
        assert can_charge_exactly(join("c"), 12)


@pytest.mark.parametrize("mode", ["kill", "kill-sleepers"])
def test_eight_processes_killed_at_random_neither_exceed_the_budget_nor_strand_a_byte(folder, mode):
    num_kills = os.environ.get("KVTIDE_TEST_KILLS", "100")
    command = [sys.executable, ledger_processes.__file__, mode, num_kills]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stderr) == (0, "")
    last = join("last", ledger_processes.BUDGET)
    assert can_charge_exactly(last, ledger_processes.BUDGET)
    assert len(list(folder.iterdir())) == 1


def test_threads_share_an_account():
    account = join("a", 1000)
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(account.charge, [1] * 1200)) == account.mapped == 1000


def test_a_forked_child_does_not_close_its_parents_account():
    code = """if True:
        import os
        from kvtide._native import Account
        a = Account("cpu", "pool", "a", 16)
        assert a.charge(4)
        if os.fork() == 0:
            a.close()
            os._exit(0)
        os.wait()
        assert not Account("cpu", "pool", "b", 16).charge(13)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_killed_engines_share_and_memory_are_freed_while_its_forked_child_lives():
    code = """if True:
        import os, sys
        from kvtide._native import Account, Reservation
        account, pages = Account("cpu", "pool", "a", 16), Reservation(1, None)
        assert account.charge(4) and pages.map([(0, 1)])
        if os.fork() == 0:
            files = [os.path.realpath(f"/proc/self/fd/{it}") for it in os.listdir("/proc/self/fd")]
            print("memfd:kvtide" in str(files) + open("/proc/self/maps").read(), flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes, text=True) as engine:
        assert engine.stdout.readline() == "False\n"
        assert (neighbour := join("b")).max_charge() == 12
        engine.kill()
        engine.wait()
        assert neighbour.max_charge() == 16


def test_a_lock_that_an_engine_leases_lapses_though_its_worker_runs():
    leased, kept = join("a"), join("a", device="GPU-1")
    for account in (leased, kept):
        account.lock_device(reclaim=False)
    leased.lease_device()
    neighbours = join("b"), join("b", device="GPU-1")
    assert [it.is_frozen() for it in neighbours] == [True, True]
    time.sleep(3.2)
    assert [it.is_frozen() for it in neighbours] == [False, True]


def test_only_a_neighbour_that_has_to_act_is_nudged():
    a, b, c = join("a"), join("b"), join("c")
    listeners = [NudgeListener([it.id]) for it in (a, b)]
    assert a.charge(12)
    c.poll(usage(needed=4, wanted=4, is_busy=True))
    assert [it.wait(0) for it in listeners] == [False, False]
    c.poll(usage(needed=5, wanted=5, is_busy=True))
    assert [it.wait(0) for it in listeners] == [True, False]


def test_names_are_numbered_printable_and_never_paths(folder):
    names = ["org/model", "org/model", "org/model", "../../x", "\x1b[2J\n\x9b\u202e", "é" * 999]
    accounts = [join(name, pool="../pool\x07", device="../device\0") for name in names]
    got = [account.name for account in accounts]
    assert got[:4] == ["org/model", "org/model-2", "org/model-3", "../../x"]
    assert got[5] == "é" * 120
    rows, _ = list_engines()
    assert all(text.isprintable() for text in got)
    assert all((it["name"] + it["pool"] + it["device"]).isprintable() for it in rows)
    assert list(folder.parent.iterdir()) == [folder]
    assert len(list(folder.iterdir())) == len(rows) == len(names)
    with pytest.raises(ValueError, match="pool's name"):
        join("a", pool="")


def test_the_folder_is_private(folder):
    account = join("a")
    assert [it.stat().st_mode & 0o777 for it in (folder, *folder.iterdir())] == [0o700, 0o600]
    account.close()
    folder.chmod(0o777)
    with pytest.raises(OSError, match="other users can write"):
        join("a")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_folder_is_refused(folder):
    folder.mkdir(0o700)
    os.chown(folder, 12345, -1)
    with pytest.raises(OSError, match="belongs to user 12345"):
        join("a")


@pytest.mark.parametrize("ending", ["", "/", "/."])
def test_a_linked_folder_is_refused(folder, monkeypatch, ending):
    folder.with_name("real").mkdir(0o700)
    folder.symlink_to("real")
    monkeypatch.setenv("KVTIDE_LEDGER_DIR", f"{folder}{ending}")
    with pytest.raises(OSError, match="symbolic link"):
        join("a")


def test_a_link_in_place_of_a_record_is_not_followed(folder):
    account = join("a")
    (record,) = folder.iterdir()
    other = folder.with_name("other")
    other.write_text("untouched")
    record.unlink()
    record.symlink_to(other)
    assert account.charge(1)
    assert other.read_bytes() == b"untouched"
