"""`castore du` against what deleting and pruning really free."""

import os
import signal

import pytest

from tests.helpers import configure, disk_bytes, flip, manifest, python, rows


def usage(cli, *args):
    return {row["thread"]: row for row in rows(cli("du", *args, "--json"))}


def about(size):
    return pytest.approx(size, abs=2000)


def test_own_shared_and_reclaimable_bytes(store, cli):
    base = os.urandom(500_000)
    for _ in range(3):
        store.thread("t").save({"base": base, "adapter": os.urandom(100_000)})
    store.thread("u").save({"base": base})
    store.run(len, "", thread="run")
    found = usage(cli)
    assert [found[name]["checkpoints"] for name in ("t", "run", None)] == [3, 2, 6]
    assert (found["t"]["own"], found["t"]["shared"]) == (about(300_000), about(500_000))
    assert (found[None]["shared"], found[None]["reclaimable"]) == (about(500_000), 0)
    assert "RECLAIMABLE" in cli("du").output

    promised, before = usage(cli, "t", "--keep-last", 1)["t"]["reclaimable"], disk_bytes(store.root)
    store.prune(keep_last=1)
    assert before - disk_bytes(store.root) == about(promised) == 200_000
    promised, before = usage(cli)["t"]["own"], disk_bytes(store.root)
    store.thread("t").delete()
    assert before - disk_bytes(store.root) == about(promised) == 101_000
    assert usage(cli)["u"]["shared"] == 0
    cli("du", "t", code=1)


def test_a_shared_file_is_reclaimable_only_if_all_its_threads_expire(store, cli, clock):
    store.thread("t").save({"base": os.urandom(500_000)})
    store.thread("t").fork("u").pin("kept")
    configure(store, '[retention]\nexpire_after = "1d"')
    clock.advance(200_000)
    assert usage(cli)[None]["reclaimable"] == about(0)
    store.thread("u").unpin("kept")
    clock.advance(200_000)
    assert usage(cli)[None]["reclaimable"] == about(500_000)


def test_a_killed_saves_bytes_are_reclaimable_and_damage_hides_no_other_thread(store, cli, app):
    module = app("""
        from castore.storage.content.scratch import Scratch
        Scratch.hand_over = lambda *_: die()
        castore.Store("store").thread("t").save({"big": os.urandom(300_000)})
    """)
    store.thread("t").save({})
    python(f"{module}.py", code=-signal.SIGKILL)
    assert usage(cli)[None]["reclaimable"] == about(300_000)
    store.thread("bad").save({"n": 1})
    flip(manifest(store, "bad"), 20)
    said = cli("du", "--json", code=1)
    assert [row["thread"] for row in rows(said)] == ["t", None]
    assert "damaged" in said.stderr
