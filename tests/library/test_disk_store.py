"""The disk tier's folder on a sound disk."""

import json
import mmap
import os
import random
import time
from itertools import pairwise

import pytest

from kvtide import InvalidArgumentError
from kvtide._core.disk import Outcome
from kvtide._native import DiskStore, disk_status
from kvtide.cli import main
from support.disk_users import MIB, PATIENCE_S, User, bytes_taken, keys_of

FAILED, DONE, MISSING, PRESENT, DECLINED, THROTTLED = Outcome


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "tier"


def fill(user, numbers):
    for start in range(0, len(numbers), 50):
        user.write(sorted(numbers[start : start + 50], reverse=True))


@pytest.mark.parametrize("rows", [(8192, 4096), (1000, 4096, 7), (1,), (65536, 131072)], ids=str)
def test_a_later_user_reads_what_was_written(folder, rows):
    writer = User(folder, 64 * MIB, rows)
    assert writer.write([1, 2]) == [DONE, DONE]
    assert writer.write([2, 3]) == [PRESENT, DONE]
    del writer
    reader = User(folder, 64 * MIB, rows)
    assert reader.read([3, 4, 1]) == reader.lookup([3, 4, 1]) == [DONE, MISSING, DONE]
    assert reader.read([]) == []
    assert reader.store.stats().read_bytes == 2 * sum(rows)
    assert reader.faults() == []


def test_another_identity_hits_nothing(folder):
    User(folder, identity=b"a").write([12])
    assert User(folder, identity=b"b").read([12]) == [MISSING]
    assert User(folder, identity=b"a1").read([2]) == [MISSING]


def test_the_least_valued_go_first_and_a_write_must_beat_them(folder):
    user, numbers = User(folder), list(range(1000))
    random.Random(0).shuffle(numbers)
    fill(user, numbers)
    stats = user.store.stats()
    assert stats.is_full
    assert 7 * MIB < stats.used_bytes < bytes_taken(folder) <= 8 * MIB
    assert user.held(range(1000)) == list(range(1000 - stats.num_blobs, 1000))
    assert stats.lowest_value == 1000 - stats.num_blobs
    outcomes = user.write([2000, 2001, 2002, 999], [5000, stats.lowest_value + 1, 5000, 0])
    assert outcomes == [DONE, DECLINED, DECLINED, PRESENT]
    assert user.store.stats().num_evicted == stats.num_evicted + 1


def test_a_refusal_holds_for_the_rest_of_its_job_and_no_longer(folder):
    user = User(folder)
    fill(user, range(600))
    job = user.store.write(b"", keys_of(range(200)), [0] * 200, [0] + [5000] * 199)
    assert user.finish(job) == [DECLINED] * 200
    assert user.write([5000]) == [DONE]


def test_a_tail_goes_before_a_head_that_another_prefix_keeps(folder):
    user, head, old_tail, new_tail = User(folder), [1, 2, 3], [4, 5], [6, 7]
    user.write(head + old_tail, [10, 9, 8, 7, 6])
    user.write(head + new_tail, [20, 19, 18, 17, 16])
    user.finish(user.store.raise_values(b"model", keys_of([1, 4]), [0, 7.5]))
    left = [user.held(range(8))]
    for number in range(100, 1000):
        user.write([number])
        if (held := user.held(range(8))) != left[-1]:
            left.append(held)
    assert [(set(a) - set(b)).pop() for a, b in pairwise(left)] == [5, 4, 7, 6, 3, 2, 1]


def test_blocks_of_several_lengths_share_the_room(folder):
    rng = random.Random(0)
    users = [User(folder, rows=(n * 4096, 4096), identity=b"%d" % n) for n in (1, 6, 40)]
    for start in range(0, 1200, 4):
        user, numbers = rng.choice(users), range(start, start + 4)
        assert user.write(numbers, [start + 100 * rng.random()] * 4) == [DONE] * 4
        assert user.read(numbers) == [DONE] * 4
    assert disk_status(folder).used_bytes > 7 * MIB
    assert [user.faults() for user in users] == [[], [], []]


def test_tiny_blocks_fill_the_index_and_still_take_turns(folder):
    user = User(folder, rows=(16,))
    fill(user, range(6000))
    assert user.held(range(5900, 6000)) == list(range(5900, 6000))
    assert bytes_taken(folder) <= 8 * MIB
    assert user.faults() == []


def test_the_write_rate_is_for_all_users_together(folder):
    rate, start = 16384, time.monotonic()
    users = [User(folder, write_rate=rate), User(folder, write_rate=rate)]
    outcomes = users[0].write(range(60)) + users[1].write(range(60, 120))
    assert outcomes[:10] == [DONE] * 10
    assert set(outcomes) == {DONE, THROTTLED}
    # Ten seconds' worth may come at once, and the last block may run into debt.
    assert outcomes.count(DONE) <= 11 + time.monotonic() - start
    assert users[1].write([0]) == [PRESENT]


def test_the_newest_users_size_holds_for_all(folder):
    old = User(folder, 16 * MIB)
    fill(old, range(900))
    new = User(folder, 8 * MIB)
    assert bytes_taken(folder) <= 8 * MIB
    assert "now has 8388608" in new.faults()[0]
    held = new.held(range(900))
    assert len(held) > 400
    assert new.read(held[-50:]) == [DONE] * 50
    fill(old, range(1000, 2000))
    assert bytes_taken(folder) <= 8 * MIB
    User(folder, 12 * MIB)
    fill(old, range(2000, 3000))
    assert 11 * MIB < bytes_taken(folder) <= 12 * MIB
    assert old.faults() == []


def test_a_size_too_small_for_the_index_empties_the_folder(folder):
    fill(User(folder, 64 * MIB, rows=(16,)), range(4000))
    user = User(folder, 4 * MIB)
    assert bytes_taken(folder) <= 4 * MIB
    assert user.write([1]) == [DONE]
    assert disk_status(folder).size_bytes == 4 * MIB


def test_records_outlast_blocks_and_only_the_newest_stay(folder):
    user = User(folder)
    store = DiskStore(folder, 8 * MIB)
    for contents in [b"old", b"", b"new"]:
        store.write_record("learned", contents)
    assert store.wait(PATIENCE_S)
    fill(user, range(600))
    assert user.store.read_record("learned", PATIENCE_S) == b"new"
    assert user.store.read_record("other", PATIENCE_S) is None
    for name in "abc":
        assert user.finish(user.store.write_record(name, name.encode() * 500_000)) == [DONE]
    found = [store.read_record(name, PATIENCE_S) for name in ["learned", *"abc"]]
    assert found == [None, None, b"b" * 500_000, b"c" * 500_000]
    with pytest.raises(InvalidArgumentError, match="can have 524288 bytes"):
        store.write_record("large", bytes(MIB))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.read(b"", [b"a"], [64]), "outside the memory"),
        (lambda store: store.read(b"", [b"a", b"b"], [0, 0]), "has not ended"),
        (lambda store: store.read(b"", [b"a"], []), "1 keys have 0 blocks"),
        (lambda store: store.write(b"", [b"a"], [0], []), "1 keys have 0 values"),
        (lambda store: store.write(b"", [b"a"], [0], [float("inf")]), "must be finite"),
    ],
)
def test_a_wrong_call_changes_nothing(folder, call, message):
    user = User(folder)
    with pytest.raises(InvalidArgumentError, match=message):
        call(user.store)
    assert user.write([1]) == user.read([1]) == [DONE]


def test_wrong_memory_and_sizes_are_refused(folder):
    region = mmap.mmap(-1, 4096)
    for memory, num_blocks, message in [
        ([bytes(8)], 1, "writable"),
        ([memoryview(region)[::2]], 1, "contiguous"),
        ([region], 3, "equal rows"),
        ([region], 0, "go together"),
        ([region, region], 1, "overlap"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            DiskStore(folder, 8 * MIB, memory=memory, num_blocks=num_blocks)
    with pytest.raises(InvalidArgumentError, match="at least 4 MiB"):
        DiskStore(folder, MIB)
    assert not folder.exists()


def test_a_closed_store_fails_its_jobs_and_lets_its_memory_go(folder):
    user = User(folder)
    assert user.store.close(PATIENCE_S)
    assert user.write([1]) == [FAILED]
    user.free_memory()
    assert user.regions[0].closed


@pytest.mark.parametrize("mode", [None, 0o755, 0o2770])
def test_the_folder_is_private(folder, mode):
    if mode:
        folder.mkdir()
        folder.chmod(mode)
    User(folder).write([1])
    assert [path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]] == [0] * 4


@pytest.mark.parametrize(
    "case", ["link", "link/", "belongs to user", "can write", "other files", "created", "opened"]
)
def test_a_folder_that_is_not_ours_is_refused_and_untouched(tmp_path, folder, case):
    folder.mkdir(0o700)
    (notes := folder / "notes").write_text("mine")
    (link := tmp_path / "link").symlink_to(folder)
    paths = {"link": link, "link/": f"{link}/", "created": folder / "a/b", "opened": notes}
    if case == "belongs to user":
        if os.geteuid():
            pytest.skip("only root can give a folder away")
        os.chown(folder, 12345, -1)
    folder.chmod(mode := {"can write": 0o777, "other files": 0o755}.get(case, 0o700))
    with pytest.raises(InvalidArgumentError, match=f"is refused: .*{case.rstrip('/')}"):
        DiskStore(paths.get(case, folder), 8 * MIB)
    assert list(folder.iterdir()) == [notes]
    assert folder.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["data", "index", "index-journal"])
def test_nothing_is_written_through_a_link(tmp_path, folder, link, name):
    user = User(folder)
    (notes := tmp_path / "notes").write_text("mine")
    (folder / f"kvtide-v1.{name}").unlink(missing_ok=True)
    link(notes, folder / f"kvtide-v1.{name}")
    assert user.write([1]) == user.read([1]) == [DONE]
    assert notes.read_text() == "mine"


def test_an_unknown_version_is_left_alone(folder, capsys):
    folder.mkdir(0o700)
    (theirs := folder / "kvtide-v2.index").write_text("later")
    user = User(folder)
    assert user.write([1]) == user.lookup([1]) == [FAILED]
    (line,) = user.faults()
    assert "version 2" in line
    for action in ["status", "clear"]:
        assert main(["disk", action, str(folder)]) == 1
        assert "version 2" in capsys.readouterr().err
    assert list(folder.iterdir()) == [theirs]
    assert theirs.read_text() == "later"


def test_status_and_clear_beside_a_user(folder, capsys):
    def kvtide(action, *flags):
        assert main(["disk", action, str(folder), *flags]) == 0
        return capsys.readouterr().out

    assert main(["disk", "status", str(folder)]) == 1
    assert "No such file" in capsys.readouterr().err
    folder.mkdir(0o700)
    (notes := folder / "notes").write_text("mine")
    assert "no disk tier" in kvtide("status") == kvtide("clear")
    assert list(folder.iterdir()) == [notes]
    user = User(folder)
    user.write(range(64))
    assert kvtide("status") == "Size     8 MiB\nUsed     1 MiB (13%)\nBlobs    64\nWritten  1 MiB\n"
    assert json.loads(kvtide("status", "--json"))["used_bytes"] == MIB
    assert "is cleared" in kvtide("clear")
    assert bytes_taken(folder) < 16384
    assert json.loads(kvtide("status", "--json"))["num_blobs"] == 0
    assert user.read([1]) == [MISSING]
    assert user.write([1]) == user.read([1]) == [DONE]
    assert user.faults() == []
    assert notes.read_text() == "mine"
