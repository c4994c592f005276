"""Arrays as pieces of byte planes."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_equal

import castore
from castore.storage.content import piecing, planes
from castore.values import encoding
from tests.conftest import REPO
from tests.helpers import bonds, damage, disk_bytes, flip, folder, needs, python, records, reopen


@pytest.fixture(autouse=True)
def _small_scale(monkeypatch):
    monkeypatch.setattr(encoding, "STREAM_MIN_BYTES", 2**18)
    monkeypatch.setattr(piecing, "PIECE_BYTES", 2**20 + 2**19)


def weights(seed, count=100_000):
    return np.random.default_rng(seed).normal(0, 0.02, count).astype("f4")


def blob_files(store, name="t"):
    return sorted((folder(store, name) / "all-blobs").iterdir(), key=os.path.getsize)


def growth(store, name, state):
    before = disk_bytes(store.root)
    store.thread(name).save(state)
    assert_equal(reopen(store).thread(name).load(), state)
    return disk_bytes(store.root) - before


def mixed():
    noise = np.random.default_rng(0).bytes(1_700_000 // 16 * 16)
    dtypes = ["u1", "<f2", ">i4", "<f8", "<c16", "M8[s]", "S5", [("a", "i1"), ("b", "f4")]]
    found = {str(d): np.frombuffer(noise[: 300_000 + 80 * n], d) for n, d in enumerate(dtypes)}
    small = [weights(n, 20 + n) for n in range(150)]
    return found | {"long": np.frombuffer(noise, "u4"), "raw": noise, "small": small, "n": 1}


@pytest.mark.parametrize("width", planes.WIDTHS)
@pytest.mark.parametrize("count", [1, 7, planes.PLANE_BYTES, planes.PLANE_BYTES + 1])
def test_planes_are_the_same_with_and_without_numpy(monkeypatch, width, count):
    data, found = os.urandom(width * count), []
    for library in (np, None):
        monkeypatch.setattr(planes, "_numpy", lambda _, library=library: library)
        split, joined = memoryview(bytearray(len(data))), memoryview(bytearray(len(data)))
        found.append(b"".join(planes.split(data, width, split)))
        planes.join(split, width, joined)
        assert joined == data
    assert found[0] == found[1]
    assert found[0].startswith(data[: planes.PLANE_BYTES * width : width])


@needs("zstd", "b3sum")
def test_every_sort_of_buffer_comes_back_and_can_be_read_without_castore(store, cli):
    value = mixed()
    store.thread("t").save({"v": value})
    assert "table" in records(store, "t", "save")[0]["values"]["v"]
    expected = b"".join(encoding.encode(value, "v").segments())
    assert (
        b"".join(encoding.encode(reopen(store).thread("t").load()["v"], "v").segments()) == expected
    )
    assert cli("cat", "t", "v", "--raw").stdout_bytes == expected
    script = REPO / "tools/read_store.py"
    assert subprocess.check_output([sys.executable, script, folder(store, "t"), "v"]) == expected
    path = blob_files(store)[-1]
    assert subprocess.getoutput(f"zstd -dc {path} | b3sum --no-names") == path.stem


def test_weights_shrink_and_small_arrays_share_a_file(store):
    state = {"big": weights(0, 600_000), "small": [weights(n, 1000) for n in range(100)]}
    assert growth(store, "t", state) < 0.86 * 2_800_000
    assert len(blob_files(store)) == 3


def test_floats_that_repeat_still_shrink_to_little(store):
    assert growth(store, "t", {"v": np.tile(weights(0, 1000), 300)}) < 20_000


def test_an_unchanged_array_is_stored_once_wherever_it_stands(store):
    base = weights(0)
    assert growth(store, "t", {"model": {"a": base, "copy": base.copy()}}) < 350_000
    assert growth(store, "t", {"moved": [np.ones(99), {"deep": base}]}) < 3000
    assert growth(store, "u", {"alone": base}) < 3000
    store.thread("t").save({"moved": [np.ones(99), {"deep": base}]})
    assert "same" in records(store, "t", "save")[-1]["values"]["moved"]


def test_small_arrays_are_found_again_and_keep_no_stale_bundle_alive(store):
    small = [weights(n, 2500) for n in range(40)]
    growth(store, "t", {"a": small})
    assert growth(store, "t", {"b": [weights(99, 2500), *small[::-1]]}) < 15_000
    for step in range(3):
        fresh = [weights(100 * step + 100 + n, 2500) for n in range(30)]
        added = growth(store, "t", {"b": [*small[:10], *fresh]})
    assert added < 30 * 9000
    store.prune(keep_last=1)
    assert sum(map(os.path.getsize, blob_files(store))) < 40 * 9000


def test_a_fork_a_prune_and_a_backup_keep_every_blob(store):
    thread, value = store.thread("t"), mixed()
    for n in (1, 2):
        thread.save({"v": value | {"w": weights(n)}})
    fork = thread.fork("u", edits={"w": weights(3)})
    store.prune(keep_last=1)
    store.backup("copy")
    thread.delete()
    for found in (fork, castore.Store("copy").thread("t")):
        assert_equal(found.load()["v"]["w"], weights(2))
        assert_equal(found.load()["v"]["small"], value["small"])
    assert damage(store) == damage(castore.Store("copy")) == []


@pytest.mark.parametrize("which", [0, -1], ids=["bundle", "large"])
@pytest.mark.parametrize("harm", ["flip", "cut", "extend", "remove"])
def test_damage_is_an_error_and_the_next_save_mends_it(store, which, harm):
    state = {"v": [weights(0), weights(1, 2000)]}
    store.thread("t").save(state)
    path = blob_files(store)[which]
    if harm == "flip":
        flip(path, 1000)
    elif harm == "remove":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-1] if harm == "cut" else path.read_bytes() + b"more")
    with pytest.raises(castore.Damaged, match=path.name):
        reopen(store).thread("t").load()
    assert damage(store)
    os.utime(path if path.exists() else ".", ns=(1, 1))
    reopen(store).thread("t").save(state)
    assert_equal(reopen(store).thread("t").load(at=1), state)


def test_a_repair_takes_a_lost_blob_from_the_pool(store):
    store.thread("t").save(state := {"v": weights(0)})
    blob_files(store)[0].unlink()
    assert os.listdir(bonds(store) / "objects")
    reopen(store).verify(repair=True)
    assert_equal(reopen(store).thread("t").load(), state)


def test_a_small_version_may_follow_one_in_pieces_and_diff_tells_them_apart(store, cli):
    growth(store, "t", {"v": [weights(0)], "same": weights(1)})
    growth(store, "t", {"v": [weights(0)[:30_000]], "same": weights(1)})
    said = cli("diff", "t").output
    assert "v[0]" in said and "same" not in said
    store.prune(keep_last=1)
    assert_equal(reopen(store).thread("t").load()["v"], [weights(0)[:30_000]])


def test_a_store_of_arrays_is_verified_where_numpy_is_missing(store):
    store.thread("t").save({"v": weights(0, 400_000)})
    code = (
        "import sys, castore; sys.modules['numpy'] = None; print(castore.Store('store').verify())"
    )
    assert python("-c", code).stdout == "[]\n"
