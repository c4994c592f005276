"""Records that wait together share a sync, and a power cut inside their write is a tear."""

import fcntl
import itertools
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import castore
from castore.schema.records import Pin
from castore.storage import access
from castore.storage.log.commit import commit
from castore.system import fs
from tests import faulty
from tests.helpers import THOROUGH, damage, manifest, records, reopen, sweep, wait_for
from tools import read_store


def together(store, *writes):
    """Make the writes while another process has thread "t" locked, so that they all queue."""
    log = access.existing(store._root, "t", lambda log: log)
    with ThreadPoolExecutor(len(writes)) as pool, open(manifest(store, "t")) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        futures = []
        for write in writes:
            futures.append(pool.submit(write))
            wait_for(lambda: len(log.queue) == len(futures))
    return [future.exception() or future.result() for future in futures]


def state(n):
    return {"n": n, "text": random.Random(n).randbytes(2000)}


def saves(store, numbers):
    return [lambda n=n: store.thread("t").save(state(n)) for n in numbers]


def numbers(store):
    return [each["n"] for each in reversed(store.thread("t").history())]


@pytest.fixture
def disk(monkeypatch):
    os.mkdir("disk")
    monkeypatch.setattr(fs, "os", double := faulty.FaultyOS("disk"))
    return double


def test_they_share_one_write_and_none_is_told_or_seen_before_it(disk):
    store, writes, told = castore.Store("disk/store"), [], []
    store.thread("t").save(state(0))
    log = access.existing(store._root, "t", lambda log: log)
    store._root.on_commit = told.append
    disk.before = lambda call, _: call == "pwrite" and writes.append((len(told), log.state.op))
    assert [each.op for each in together(store, *saves(store, range(1, 9)))] == [*range(2, 10)]
    assert writes == [(0, 1)]
    assert numbers(reopen(store)) == [*range(9)]


def test_one_that_lingers_is_written_by_the_next_or_else_by_itself(disk):
    store, writers = castore.Store("disk/store"), []
    store.thread("t").save(state(0))
    log = access.existing(store._root, "t", lambda log: log)
    disk.before = lambda call, _: call == "pwrite" and writers.append(threading.get_ident())

    def pin(name, linger_s):
        commit(store._root, log, lambda _: Pin(name, 1), linger_s=linger_s)
        return threading.get_ident()

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(pin, "first", 200)
        wait_for(lambda: log.queue)
        second = pool.submit(pin, "second", 200).result()
        assert writers == [second] != [first.result()]
        assert [pool.submit(pin, "alone", 0.001).result()] == writers[1:]
    assert [each["name"] for each in records(store, "t")[-3:]] == ["first", "second", "alone"]


def test_each_is_decided_after_those_before_it_and_a_refusal_is_its_own(store):
    shared, stale = store.thread("t"), store.thread("t")
    shared.save(state(0))
    stale.load()
    outcomes = together(
        store,
        lambda: shared.save(state(1)),
        lambda: stale.save(state(2)),
        lambda: shared.save(state(3)),
        shared.cancel,
        shared.cancel,
    )
    kinds = [type(each).__name__ for each in outcomes]
    assert kinds == ["Checkpoint", "Conflict", "Checkpoint", "NoneType", "Conflict"]
    assert numbers(store) == [0, 1, 3]
    assert damage(store) == []


def test_a_failed_write_fails_them_all(disk):
    store = castore.Store("disk/store")
    store.thread("t").save(state(0))

    def full(call, _):
        if call == "pwrite":
            raise faulty.error(28)

    disk.before = full
    assert {type(each) for each in together(store, *saves(store, [1, 2, 3]))} == {castore.DiskFull}
    disk.before = lambda *_: None
    store.thread("t").save(state(4))
    assert numbers(store) == [0, 4]


@pytest.mark.parametrize("earlier", [1, 99])  # after 99 saves, the group starts with a summary
def test_a_power_cut_may_keep_any_of_a_groups_pages(disk, earlier):
    store, images = castore.Store("disk/store"), []
    for _ in range(earlier):
        store.thread("t").save({"n": 0})
    disk.before = lambda call, args: call == "pwrite" and images.extend(disk.tears(args))
    together(store, *saves(store, range(1, 7)))
    fs.os, kept = faulty.NoSyncOS(), set()
    assert len(images) > 30
    for image in sweep(images, every=3):
        faulty.write_image(image, "image")
        cut = castore.Store("image/store")
        found = numbers(cut)[earlier:]
        assert found == [*range(1, len(found) + 1)]
        kept.add(len(found))
        cut.thread("t").save({"n": "next"})
        assert numbers(reopen(cut))[earlier:] == [*found, "next"]
        assert damage(cut) == []
        theirs = read_store.Thread("image/store/bonds/threads/t").records.values()
        assert sum(each["kind"] == "save" for each in theirs) == earlier + len(found) + 1
        shutil.rmtree("image")
    assert len(kept) > (3 if THOROUGH else 1)


@pytest.mark.parametrize("later", [[9], [8, 9]])
def test_the_same_hole_in_an_earlier_group_is_damage(store, later):
    store.thread("t").save(state(0))
    together(store, *saves(store, [1, 2, 3]))
    together(store, *saves(store, later))
    at = [each["at"] for each in records(store, "t", "save")]
    with open(manifest(store, "t"), "r+b") as file:
        for start in [at[2], at[4]][: len(later)]:  # and the last group's first record too
            file.seek(start + 100)
            file.write(bytes(512))
    with pytest.raises(castore.Damaged):
        reopen(store).thread("t").history()
    assert damage(store)


def test_a_tear_just_before_a_summary(store):
    for n in range(99):
        store.thread("t").save({"n": n})
    with open(manifest(store, "t"), "ab") as file:
        file.write(b'{"kind":"sa')
    store.thread("t").save({"n": 99})
    assert b'!\n{"kind":"summary"' in manifest(store, "t").read_bytes()
    assert numbers(reopen(store)) == [*range(100)]


def test_a_tear_mark_that_loses_its_first_sector(store):
    store.thread("t").save({"n": 0})
    path = manifest(store, "t")
    path.write_bytes(path.read_bytes().ljust(511, b"x"))
    reopen(store).thread("t").save({"n": 1})
    data = path.read_bytes()
    path.write_bytes(data[:511] + b"\0" + data[512:])
    assert numbers(reopen(store)) == [0, 1]


def test_many_threads_through_one_handle(store):
    thread, count = store.thread("t"), itertools.count()
    barrier = threading.Barrier(8)

    def work(_):
        barrier.wait()
        return [thread.save({"n": next(count)}).op for _ in range(30)]

    with ThreadPoolExecutor(8) as pool:
        ops = sorted(op for each in pool.map(work, range(8)) for op in each)
    assert ops == [*range(1, 241)]
    assert sorted(numbers(reopen(store))) == [*range(240)]
    assert damage(store) == []
