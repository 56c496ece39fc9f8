"""Each fault of a disk costs hits and one line of the log. `User` checks every read."""

import errno
import os
import resource
import shutil
import sqlite3
from contextlib import closing, suppress

import pytest

from kvtide import InvalidArgumentError
from kvtide._core.disk import Outcome
from kvtide._native import clear_disk, disk_status
from support.disk_users import MIB, PATIENCE_S, Process, User, bytes_taken

FAILED, DONE, MISSING, PRESENT, DECLINED, THROTTLED = Outcome
DATA, INDEX = "kvtide-v1.data", "kvtide-v1.index"
KEYS = range(20)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "tier"


@pytest.fixture
def user(folder):
    user = User(folder)
    assert user.write(KEYS) == [DONE] * len(KEYS)
    return user


@pytest.fixture
def start(folder):
    processes = []

    def start(**options):
        processes.append(Process(folder, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


def flip(path, offset):
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 4]), offset)


def edit_index(folder, script):
    with closing(sqlite3.connect(folder / INDEX)) as index:
        index.executescript(script)


def assert_recovers(user, words):
    assert set(user.write(KEYS)) <= {DONE, PRESENT}
    assert user.read(KEYS) == [DONE] * len(KEYS)
    (line,) = user.faults()
    assert words in line


def test_a_flipped_bit_costs_its_block(folder, user):
    for block in (3, 7):
        flip(folder / DATA, block * 16384 + 9000)
    assert user.read(KEYS) == [FAILED if key in (3, 7) else DONE for key in KEYS]
    assert user.lookup([3]) == [MISSING]
    assert user.store.stats().num_faults == 2
    assert_recovers(user, "checksum")


def test_a_damaged_record_is_not_returned(folder):
    user = User(folder)
    user.finish(user.store.write_record("learned", b"contents"))
    flip(folder / DATA, 2)
    assert user.store.read_record("learned", PATIENCE_S) is None
    assert "checksum" in user.faults()[0]


def test_an_index_that_leads_to_another_blob_with_its_checksum_gives_no_hit(folder, user):
    edit_index(
        folder,
        """UPDATE blobs SET (place, checksum) = (SELECT place, checksum FROM blobs WHERE value = 2)
           WHERE value = 1""",
    )
    assert user.read([1]) == [FAILED]


@pytest.mark.parametrize(
    ("damage", "num_left", "words"),
    [
        (lambda folder: os.truncate(folder / DATA, 5 * 16384 + 100), 5, "cut short"),
        (lambda folder: (folder / DATA).unlink(), 0, "deleted"),
        (lambda folder: (folder / INDEX).unlink(), 0, "damaged index"),
        (lambda folder: os.truncate(folder / INDEX, 0), 0, "damaged index"),
        (lambda folder: os.truncate(folder / INDEX, 5000), 0, "damaged index"),
        (lambda folder: (folder / INDEX).write_bytes(b"?" * 9000), 0, "damaged index"),
        (lambda folder: edit_index(folder, "UPDATE blobs SET place = 1"), 0, "damaged index"),
        (lambda folder: edit_index(folder, "DROP TABLE blobs"), 0, "damaged index"),
    ],
)
@pytest.mark.parametrize("is_restarted", [False, True])
def test_cut_deleted_and_damaged_files(folder, user, damage, num_left, words, is_restarted):
    damage(folder)
    user = User(folder) if is_restarted else user
    assert user.read(KEYS) == [DONE] * num_left + [MISSING] * (len(KEYS) - num_left)
    assert_recovers(user, words)


def test_a_deleted_folder_is_made_again(folder, user):
    shutil.rmtree(folder)
    assert user.read([1]) == [MISSING]
    assert user.write([1]) == User(folder).read([1]) == [DONE]


def test_an_index_that_asks_for_a_write_ahead_log_is_replaced(folder, user):
    edit_index(folder, "PRAGMA journal_mode = WAL")
    assert_recovers(User(folder), "header is wrong")


def test_a_flipped_size_does_not_let_the_folder_grow(folder, user):
    flip(folder / INDEX, (folder / INDEX).read_bytes().index((8 * MIB).to_bytes(8, "little")) + 3)
    edit_index(folder, "UPDATE blobs SET value = value + 1")
    assert_recovers(user, "totals are wrong")
    assert bytes_taken(folder) <= 8 * MIB


def test_a_place_outside_the_data_file_is_never_written_to(folder, user):
    edit_index(folder, f"UPDATE free SET start = {64 * MIB}")
    assert user.write([100]) == user.read([100]) == [DONE]
    assert "not in the data file" in user.faults()[0]


def test_clear_mends_what_status_cannot_read(folder, user):
    (folder / INDEX).write_bytes(b"?" * 9000)
    with pytest.raises(OSError, match="damaged index"):
        disk_status(folder)
    assert clear_disk(folder)
    assert user.write([1]) == [DONE]


@pytest.mark.parametrize(
    ("code", "words"),
    [(errno.ENOSPC, "full"), (errno.EROFS, "cannot be read or written"), (errno.EIO, "cannot be")],
)
def test_a_disk_that_takes_no_writes_still_gives_hits(user, start, code, words):
    other = start(disk={"write_errno": code})
    for _ in range(3):
        assert other.write([100, 101]) == [FAILED] * 2
        assert other.read(KEYS) == [DONE] * len(KEYS)
    other.set_disk(write_errno=0)
    assert other.write([100]) == [DONE]
    assert_recovers(other, words)


def test_a_disk_that_is_broken_from_the_start_is_used_once_it_works(start):
    user = start(disk={"write_errno": errno.EROFS, "read_errno": errno.EIO})
    assert user.write([1]) == user.read([1]) == user.lookup([1]) == [FAILED]
    user.set_disk(write_errno=0, read_errno=0)
    assert_recovers(user, "cannot be read or written")


def test_a_file_system_with_less_room_than_the_size_evicts(folder, start):
    user = start(size=256 * MIB, rows=(MIB,))
    resource.prlimit(user.popen.pid, resource.RLIMIT_FSIZE, (100 * MIB, 100 * MIB))
    assert user.write(range(64)) == [DONE] * 64
    assert user.write([100, 101]) == user.read([100, 101]) == [DONE] * 2
    assert user.held([0, 1, 2]) == [2]
    (line,) = user.faults()
    assert "file system is full" in line


def test_a_hung_read_keeps_its_blocks_until_it_returns(user, start):
    other = start(timeout_s=0.0, disk={"data_hangs": 1})
    job = other.start_read([1, 2])
    other.await_hang()
    other.call_store("cancel", job)
    assert other.poll() == {}
    with pytest.raises(InvalidArgumentError, match="has not ended"):
        other.call_store("read", b"model", [b"3"], [0])
    assert not other.call_store("close", 0.01)
    other.set_disk(data_hangs=0)
    assert other.finish(job)[1] is FAILED
    assert other.block(1) == bytes(16384)


def test_the_memory_of_a_hung_read_is_never_freed(user, start):
    other = start(disk={"data_hangs": 1})
    other.start_read([1])
    other.await_hang()
    with pytest.raises(BufferError):
        other.free_memory()


def test_jobs_behind_a_hung_index_end_and_touch_nothing_later(user, start):
    other = start(timeout_s=0.05)
    other.set_disk(index_hangs=1)
    job = other.start_read([1])
    other.await_hang()
    assert other.finish(job) == other.lookup([1]) == other.write([100]) == [FAILED]
    assert other.call_store("read_record", "learned", 0.01) is None
    assert other.call_store("stats").is_stalled
    (line,) = other.faults()
    assert "has not answered" in line
    other.fill(0, reused := b"r" * 16384)
    other.set_disk(index_hangs=0)
    assert other.call_store("close", PATIENCE_S)
    assert not other.call_store("stats").is_stalled
    assert other.block(0) == reused


@pytest.mark.parametrize("file", ["data_hangs", "index_hangs"])
def test_a_process_exits_while_its_disk_hangs(user, start, file):
    other = start()
    other.set_disk(**{file: 1})
    other.start_write([100])
    other.await_hang()
    assert other.exit() == 0
    assert user.write([100]) == user.read([100]) == [DONE]


def test_a_writer_that_wakes_after_its_place_was_given_away_costs_a_hit(folder, user, start):
    late = start(disk={"data_hangs": 1})
    job = late.start_write([100])
    late.await_hang()
    edit_index(folder, "UPDATE reservations SET made_at = 0")
    assert user.write([101]) == [DONE]
    late.set_disk(data_hangs=0)
    assert late.finish(job) == [FAILED]
    assert user.read([100, 101]) == [MISSING, FAILED]


def test_a_block_that_is_evicted_during_its_read_is_a_plain_miss(folder, user, start):
    reader = start(disk={"data_hangs": 1})
    job = reader.start_read([0])
    reader.await_hang()
    for first in range(100, 600, 50):
        user.write(range(first, first + 50))
    reader.set_disk(data_hangs=0)
    assert reader.finish(job) == [MISSING]
    assert reader.faults() == []


def test_a_kill_at_each_write_loses_only_that_job(folder, user, start):
    for num_writes in range(1, 200, 3):
        with suppress(EOFError):
            start(disk={"writes_until_kill": num_writes}).write([100 + num_writes, 1000])
            break
        assert user.read(KEYS) == [DONE] * len(KEYS)
        assert FAILED not in user.read([100 + num_writes])
    assert 10 < num_writes < 190
    edit_index(folder, "UPDATE reservations SET made_at = 0")
    user.write([0])
    status = disk_status(folder)
    assert status.used_bytes == status.num_blobs * 16384
    assert user.faults() == []
