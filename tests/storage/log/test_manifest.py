"""Tears and damage in a manifest."""

import json

import pytest

import castore
from tests.helpers import damage, flip, manifest, prose, records, reopen, sweep


def saved(store, states):
    """The manifest's path, and its length after each save."""
    ends = []
    for state in states:
        store.thread("t").save(state)
        ends.append(manifest(store, "t").stat().st_size)
    return manifest(store, "t"), ends


def test_a_cut_at_every_offset_opens_at_the_last_whole_record_and_takes_more(store):
    states = [{"n": n, "text": prose(300 + 30 * n)} for n in range(3)]
    path, ends = saved(store, states)
    whole = path.read_bytes()
    for cut in sweep(range(whole.index(b"\n") + 1, len(whole) + 1), every=7):
        path.write_bytes(whole[:cut])
        kept = [state for state, end in zip(states, ends, strict=True) if end <= cut]
        thread = reopen(store).thread("t")
        assert thread.load() == (kept[-1] if kept else None)
        thread.save({"cut": cut})
        assert path.read_bytes().startswith(whole[:cut])
        assert [each.load() for each in reopen(store).thread("t").history()] == [
            {"cut": cut},
            *kept[::-1],
        ]


def test_a_cut_first_record_is_damage_since_it_was_synced_before_it_could_be_seen(store):
    path, _ = saved(store, [{"n": 1}])
    whole = path.read_bytes()
    for cut in range(whole.index(b"\n") + 1):
        path.write_bytes(whole[:cut])
        with pytest.raises(castore.Damaged):
            reopen(store).thread("t").load()


def test_each_flipped_bit_gives_the_right_value_or_a_loud_error(store):
    states = [{"n": n, "text": "a b @ c" * 3} for n in range(2)]
    path, ends = saved(store, states)
    for at in sweep(range(ends[-1]), every=3):
        for bit in range(8):
            flip(path, at, 1 << bit)
            store._root.logs.clear()
            with pytest.raises(castore.Damaged, match=r"'t' is damaged.* line \d.*\n.*--repair"):
                store.thread("t").load()
            flip(path, at, 1 << bit)
    assert store.thread("t").load() == states[-1]


def test_damage_before_the_last_summary_spares_the_head_but_not_the_history(store):
    path, ends = saved(store, [{"n": n} for n in range(200)])
    flip(path, ends[5] - 30)
    thread = reopen(store).thread("t")
    assert thread.load() == {"n": 199}
    with pytest.raises(castore.Damaged, match="line 7"):
        thread.history()


@pytest.mark.parametrize("hole", [slice(0, 1), slice(0, 40), slice(20, 60), slice(50, None)])
def test_a_hole_of_nuls_in_the_last_line_is_a_tear_that_verify_lists(store, hole):
    path, ends = saved(store, [{"n": 1}, {"n": 2}])
    whole = path.read_bytes()
    last = bytearray(whole[ends[0] :])
    last[hole] = bytes(len(last[hole]))
    path.write_bytes(whole[: ends[0]] + last)
    thread = reopen(store).thread("t")
    assert thread.load() == {"n": 1}
    thread.save({"n": 3})
    assert [each["n"] for each in reopen(store).thread("t").history()] == [3, 1]
    assert [(each.level, each.problem) for each in store.verify()] == [("note", "torn")]


def test_a_hole_in_an_earlier_line_is_damage(store):
    path, ends = saved(store, [{"n": n} for n in range(3)])
    whole = bytearray(path.read_bytes())
    whole[ends[0] + 10 : ends[0] + 30] = bytes(20)
    path.write_bytes(whole)
    with pytest.raises(castore.Damaged):
        reopen(store).thread("t").load()


def test_a_tear_in_the_mark_of_a_tear_is_passed_over_too(store):
    path, _ = saved(store, [{"n": 1}])
    for torn in (b'{"kind":"sa', b"!", b'!\n{"ki', b"\0\0\0\n"):
        path.write_bytes(path.read_bytes() + torn)
        assert reopen(store).thread("t").load() == {"n": 1}
    reopen(store).thread("t").save({"n": 2})
    assert reopen(store).thread("t").load() == {"n": 2}
    assert not damage(store)


def test_a_lost_line_is_noticed_from_the_tail(store):
    path, _ = saved(store, [{"n": n} for n in range(200)])
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:3] + lines[4:]))
    with pytest.raises(castore.Damaged, match="lost or altered"):
        reopen(store).thread("t").load()


def test_other_threads_work_beside_a_damaged_one(store):
    path, _ = saved(store, [{"n": 1}])
    flip(path, path.stat().st_size - 40)
    store = reopen(store)
    store.thread("other").save({"n": 2})
    with pytest.warns(RuntimeWarning, match="'t' is damaged"):
        assert [thread.load() for thread in store.threads()] == [{"n": 2}]


def test_a_cold_load_reads_only_the_tail(store, monkeypatch):
    from castore.system import fs

    thread = store.thread("t")
    for n in range(1500):
        thread.save({"n": n, "same": prose(2000)})
    sizes, read = [], fs.File.read
    monkeypatch.setattr(
        fs.File, "read", lambda f, at, n: sizes.append(len(d := read(f, at, n))) or d
    )
    assert reopen(store).thread("t").load() == {"n": 1499, "same": prose(2000)}
    assert sum(sizes) < 64 * 1024 < manifest(store, "t").stat().st_size / 3


def test_small_values_are_readable_in_their_line(store):
    store.thread("t").save({"epoch": 3, "loss": [0.5, 0.25]})
    (record,) = records(store, "t", "save")
    assert record["values"] == {"epoch": {"json": 3}, "loss": {"json": [0.5, 0.25]}}
    assert json.loads(manifest(store, "t").read_text().splitlines()[0])["name"] == "t"
