"""Power cuts and kills at every filesystem call of a background save and of a sharded one."""

import numpy as np
import pytest

from castore.storage.content import pieces, piecing
from castore.storage.content.reading import Reader
from castore.training import background, sharding
from castore.values import arrays, encoding
from castore.values.shards import Shard, Sharded
from tests import faulty
from tests.storage import test_crashes as crashes
from tests.storage.test_crashes import bench  # noqa: F401 - a fixture


def rows(seed):
    return np.random.default_rng(seed).random((1, 2200))


def first(store, clock):
    store.thread("t").save({"w": [rows(0), rows(1), np.ones(300)]})


def in_background(store):
    state = {"w": [rows(0), rows(2), np.ones(300), np.arange(300)]}
    try:
        store.thread("t").save(state, background=True).result()
    finally:
        background._failed.clear()  # the next try stands for another process


def sharded(store):
    """Two ranks, of which the first has not changed."""
    with sharding.gather_into(store._root, "t") as scratch:
        shards = []
        for rank, part in enumerate([rows(0), rows(3)]):
            items = arrays.items_of(part, arrays.array_bytes(part))
            (placed,) = sharding.place(store._root, "t", scratch.path, [items])
            shards.append(Shard([rank, 0], [1, 2200], placed))
        store.thread("t").save({"w": Sharded("float64", [2, 2200], shards)})


def stored_bytes(log, record):
    reader = Reader(log)
    return {key: reader.read(reader.locate(record, key)) for key in record.values}


@pytest.fixture(params=[in_background, sharded])
def change(request, monkeypatch):
    def observe(store):
        threads = (store.thread(name) for name in ("t", "bystander"))
        return {t.name: [(c.op, c._read(stored_bytes)) for c in t.history()[::-1]] for t in threads}

    monkeypatch.setattr(encoding, "STREAM_MIN_BYTES", 1024)
    for module in (piecing, pieces):
        monkeypatch.setattr(module, "ALONE_MIN_BYTES", 16_000)
    monkeypatch.setattr(crashes, "observe", observe)
    monkeypatch.setitem(crashes.CHANGES, "training", (first, request.param))
    return "training"


def test_a_power_cut_at_every_call(bench, change):  # noqa: F811
    crashes.test_a_power_cut_at_every_call(bench, change)


def test_a_kill_at_every_call(bench, change):  # noqa: F811
    kills = crashes.each_call(bench, change, faulty.WRITES, lambda test: test.disk.kill())
    for test, after, _, outcome in kills:
        assert outcome is faulty.Killed
        assert len(after["t"]) == 2
        image = test.disk.image(test.disk.unsynced(), data=True)
        test.check(image, after, test.acked, returned=False)
