"""Damage a store, then go through the command line: verify fails, repair, verify passes."""

import random
import shutil

import pytest

import castore
from tests.helpers import bonds, flip, folder, holds, manifest, note, notes, reopen, rows


def state(n):
    return {"n": n, "blob": random.Random(n).randbytes(30_000)}


@pytest.fixture
def filled(store):
    for n in (1, 2, 3):
        store.thread("t").save(state(n))
    store.thread("other").save({"n": 0})
    return store


def mend(cli, store):
    """What verify found, and the op counts that are left."""
    found = rows(cli("verify", "--json", code=1))
    assert "repaired: " in cli("verify", "--repair").output
    assert "no damage" in cli("verify").output
    history = reopen(store).thread("t").history()
    assert all(each.load() == state(each.op) for each in history)
    assert reopen(store).thread("other").load() == {"n": 0}
    return found, [each.op for each in history]


def last_blob(store):
    from blake3 import blake3

    return folder(store, "t") / "blobs" / f"{blake3(state(3)['blob']).hexdigest()}.zst"


def test_a_flipped_bit_in_the_last_line(filled, cli):
    flip(path := manifest(filled, "t"), path.stat().st_size - 100)
    damaged = path.read_bytes()
    assert f" -C {filled.root} verify --repair t" in cli("show", "t", code=1).stderr
    assert "damaged" in cli("ls", code=1).stdout
    found, left = mend(cli, filled)
    assert (found[0]["thread"], left) == ("t", [2, 1])
    assert "line 4" in found[0]["detail"]
    assert [each.read_bytes() for each in bonds(filled).glob("quarantine/*/manifest.jsonl")] == [
        damaged
    ]
    filled.thread("t").save({"after": 1})  # by a process that had the old file open
    assert reopen(filled).thread("t").load() == {"after": 1}


@pytest.mark.parametrize("at", [3, 25, 60])
def test_a_flipped_bit_in_the_first_line(filled, cli, at):
    flip(manifest(filled, "t"), at)
    assert mend(cli, filled)[1] == [3, 2, 1]


def test_a_flipped_bit_in_a_blob(filled, cli):
    flip(blob := last_blob(filled), 1000)
    damaged = blob.read_bytes()
    found, left = mend(cli, filled)
    assert (found[0]["checkpoints"], left) == ([3], [2, 1])
    assert damaged in [
        each.read_bytes() for each in bonds(filled).glob("quarantine/*") if each.is_file()
    ]
    assert reopen(filled).thread("t").save(state(3)).op == 4  # a lost op count is not used again
    assert reopen(filled).thread("t").load() == state(3)


@pytest.mark.parametrize(("pooled", "left"), [(True, [3, 2, 1]), (False, [2, 1])])
def test_a_missing_blob(filled, cli, pooled, left):
    (blob := last_blob(filled)).unlink()
    if not pooled:
        (bonds(filled) / "objects" / blob.name).unlink()
    assert mend(cli, filled)[1] == left


def test_a_lost_line(filled, cli):
    lines = (path := manifest(filled, "t")).read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:2] + lines[3:]))
    found, left = mend(cli, filled)
    assert (found[0]["checkpoints"], left) == ([2], [3, 1])


def test_a_missing_threads_folder(filled, cli):
    shutil.rmtree(bonds(filled) / "threads")
    with pytest.raises(castore.Damaged, match="--repair"):
        reopen(filled).thread("t").load()
    assert mend(cli, filled)[1] == [3, 2, 1]


def test_a_store_copied_with_its_symlinks_followed(filled, cli):
    shutil.copytree(filled.root, "copy")
    shutil.rmtree(filled.root)
    shutil.move("copy", filled.root)
    assert mend(cli, filled)[1] == [3, 2, 1]


@pytest.mark.parametrize("newer_in", ["history", "checkpoints"])
def test_of_twins_the_later_wins_wherever_it_is(filled, cli, newer_in):
    home, twin = folder(filled, "t"), bonds(filled) / "history" / "00000001" / "t"
    shutil.copytree(home, twin)
    older = (twin if newer_in == "checkpoints" else home) / "manifest.jsonl"
    older.write_bytes(b"".join(older.read_bytes().splitlines(keepends=True)[:-1]))
    found, left = mend(cli, filled)
    assert (found[0]["problem"], left) == ("twin", [3, 2, 1])


def test_a_stale_twin_is_never_run_even_if_the_name_points_at_it(store):
    job = castore.handler("job")(lambda: note("ran"))
    store.stage(job, thread="t")
    shutil.copytree(store.root, "before", symlinks=True)
    store.beat([job])
    (bonds(store) / "threads" / "t").unlink()
    shutil.copytree("before", store.root, symlinks=True, dirs_exist_ok=True)
    assert "newer copy" in reopen(store).beat([job]).problems[0]
    store.verify(repair=True)
    assert (reopen(store).beat([job]).problems, notes()) == ([], ["ran"])


def test_a_repaired_run_is_held_and_redoes_only_what_was_lost(store, cli):
    part = castore.step(name="part")(lambda n: note(n) or f"result {n}")
    job = castore.handler("job")(lambda: [[part(n) for n in range(3)], castore.ask("ok")])
    with pytest.raises(castore.Waiting):
        store.run(job, thread="t")
    store.thread("t").answer("ok", True)
    flip(path := manifest(store, "t"), path.read_bytes().index(b"result 1"))
    cli("verify", "--repair")
    store = reopen(store)
    assert (store.beat([job]).started, store.thread("t").status) == ([], "held")
    cli("retry", "t")
    assert store.beat([job]).outcomes == {"done": 1}
    assert notes() == ["0", "1", "2", "1"]


def test_a_lost_agenda_link_and_a_low_counter(store, cli):
    job = castore.handler("job", retry=castore.Retry(attempts=1))(lambda: 1 / 0)
    store.stage(job, thread="t")
    store.beat([job])
    store.thread("t").retry()
    next(bonds(store).glob("checkpoints/0*/t")).unlink()
    (bonds(store) / "counter").write_text(f"{1:018} {0:018}\n")
    assert [row["problem"] for row in rows(cli("verify", "--json", code=1))] == [
        "agenda",
        "counter",
    ]
    cli("verify", "--repair")
    assert store.beat([job]).started == ["t"]


def test_rm_takes_a_damaged_thread_and_its_quarantine(filled, cli):
    filled.thread("t").save({"v": "MARKER"})
    flip(path := manifest(filled, "t"), path.stat().st_size - 30)
    cli("verify", "--repair")
    flip(manifest(reopen(filled), "t"), 5)
    cli("rm", "t")
    assert not holds(filled.root, "MARKER")
    assert "checked 1 thread: no damage" in cli("verify").output


@pytest.mark.parametrize("size", [60_000, 5_000_000])
def test_saving_the_same_value_again_does_not_rest_on_a_damaged_blob(store, size):
    value = {"v": [random.Random(0).randbytes(size)]}
    store.thread("t").save(value)
    flip(next((folder(store, "t") / "blobs").iterdir()), 1000)
    reopen(store).thread("t").save(value)
    assert [each.load() for each in reopen(store).thread("t").history()] == [value, value]
    assert not store.verify()


def test_pruning_does_not_trade_whole_checkpoints_for_a_damaged_one(filled, cli):
    flip(last_blob(filled), 1000)
    cli("prune", "--keep-last", 1, code=1)
    assert mend(cli, filled)[1] == [2, 1]


@pytest.mark.parametrize("lost", ["manifest", "folder"])
def test_a_lost_manifest_or_folder_is_not_taken_for_no_thread(store, cli, lost):
    store.run(len, "", thread="t")
    store.beat()
    home = folder(store, "t")
    shutil.rmtree(home)
    if lost == "manifest":
        home.mkdir()
    with pytest.raises(castore.Damaged):
        reopen(store).run(len, "", thread="t")
    cli("ls", code=1)
    cli("verify", code=1)
    assert "castore rm t" in cli("verify", "--repair", code=1).output
    cli("rm", "t")
    assert "checked 0 threads: no damage" in cli("verify").output


def test_rm_takes_a_twin_too(filled, cli):
    shutil.copytree(folder(filled, "t"), bonds(filled) / "history" / "00000001" / "t")
    cli("rm", "t")
    assert "checked 1 thread: no damage" in cli("verify").output
