"""Pruning, expiry and deletion."""

import random

import pytest

import castore
from tests.helpers import bonds, configure, holds, note, notes, prose, reopen, rows

DAY = 86400


def test_the_default_keeps_everything(store, clock, cli):
    store.thread("t").save({})
    store.run(len, "", thread="run")
    clock.advance(9999 * DAY)
    store.beat()
    assert "no rule" in cli("prune").output
    assert len(store.threads()) == 2


def test_what_expires_and_what_never_does(store, clock, cli):
    step = castore.step(name="step")(note)
    parked = castore.handler("parked")(lambda: [step(1), step(2), castore.ask("ok")])
    store.thread("plain").save({})
    store.thread("pinned").save({}, pin="keep")
    for name in ("finished", "awaited"):
        store.run(len, "", thread=name)
    store.stage("later", thread="pending", after="awaited")
    with pytest.raises(castore.Waiting):
        store.run(parked, thread="parked")
    store = configure(
        store, '[retention]\nkeep_last = 1\nexpire_after = "90 days"\nhistory_age = "30d"'
    )
    clock.advance(31 * DAY)
    assert (
        cli("prune", "--dry-run").output == "would delete 'finished': done, last written 31 d ago\n"
    )
    assert [row["thread"] for row in rows(cli("prune", "--json"))] == ["finished"]
    clock.advance(60 * DAY)
    with store.thread("plain").claim():
        assert store.prune() == []
    store.prune()
    assert [thread.name for thread in store.threads()] == ["awaited", "parked", "pending", "pinned"]
    store.thread("parked").answer("ok", True)
    store.run(parked, thread="parked")
    assert notes() == ["1", "2"]


def test_an_age_that_deletes_needs_its_unit(store, cli):
    assert "30 days" in cli("prune", "--expire-after", "30", code=2).stderr
    assert "months" in cli("prune", "--expire-after", "6M", code=2).stderr


def test_pruning_keeps_pins_the_place_and_the_age(store, clock):
    thread = store.thread("t")
    for n in range(10):
        thread.save({"text": prose(3000 + 100 * n)}, pin="first" if n == 0 else None)
    thread.pin("third", 3)
    thread.pin("gone", 4)
    thread.unpin("gone")
    clock.advance(DAY)
    store.beat()
    before = thread.info()
    assert store.prune(keep_last=2)[0].detail == "6 old checkpoints"
    assert reopen(store).thread("t").info() == before
    assert [(c.op, len(c["text"])) for c in thread.history()] == [
        (10, 3900),
        (9, 3800),
        (3, 3200),
        (1, 3000),
    ]
    assert not store.verify()


@pytest.mark.parametrize("how", ["rm", "expiry"])
def test_no_byte_of_a_deleted_thread_is_left(store, clock, cli, how):
    noise = random.Random(0).randbytes(40_000).hex()
    job = castore.handler("job", retry=castore.Retry(attempts=1))(lambda text: {}[text[:30]])
    values = {
        "tiny": "MARKER",
        "raw": b"MARKER" * 9,
        "zstd": "MARKER" + prose(5000),
        "file": "MARKER" + noise,
    }
    store.thread("MARKER-plain", keep_last=1).save(values)
    store.thread("survivor").save({"file": noise})
    store.stage(job, "MARKER" + noise, thread="MARKER-run")
    store.beat([job])
    store.thread("MARKER-run").resolve(why="MARKER")
    assert holds(store.root, "MARKER")
    if how == "rm":
        cli("rm", "MARKER-plain", "MARKER-run")
    else:
        clock.advance(2 * DAY)
        store.thread("survivor").save({"file": noise})
        cli("prune", "--expire-after", "1 day")
    assert not holds(store.root, "MARKER")
    assert len(list((bonds(store) / "objects").iterdir())) == 1
    assert reopen(store).thread("survivor").load() == {"file": noise}


def test_rm_refuses_a_claimed_thread_and_a_mistyped_one(store, cli):
    with store.thread("nightly").claim():
        assert "did you mean 'nightly'" in cli("rm", "nightly", "nighty", "--force", code=1).stderr
        cli("rm", "nightly", code=4)
        cli("rm", "nightly", "--force")
