"""Breaking a claim takes two records, and nobody gets the run between them."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

import castore
from castore.schema.records import Break
from castore.storage.log import grouping
from tests.helpers import note, notes, records, reopen


@pytest.fixture
def after_a_break(monkeypatch):
    """Call something once a `break` record is durable and its lock is free."""

    def arrange(rival):
        append = grouping.append

        def append_then_yield(root, log, entry):
            append(root, log, entry)
            if isinstance(entry.record, Break):
                rival()

        monkeypatch.setattr(grouping, "append", append_then_yield)

    return arrange


@pytest.fixture
def stuck(store):
    """Thread "t", whose worker has recorded one step and hangs. Gives its handler."""
    began, go = Event(), Event()

    @castore.handler("job")
    def job():
        castore.step(name="first")(note)("first")
        if not began.is_set():
            began.set()
            go.wait()
        return "done"

    with ThreadPoolExecutor(1) as pool:
        ousted = pool.submit(reopen(store).run, job, thread="t")
        began.wait()
        yield job
        go.set()
    assert isinstance(ousted.exception(), castore.Conflict)


def test_a_rival_for_the_claim_does_not_make_the_retry_fail(store, stuck, after_a_break):
    claim, refusals = reopen(store).thread("t").claim(), []

    def rival():
        try:
            claim.__enter__()
        except castore.Busy as error:
            refusals.append(error)

    after_a_break(rival)
    store.thread("t").retry(break_claim=True)
    assert (len(refusals), store.thread("t").status) == (1, "pending")
    assert store.run(stuck, thread="t") == "done"


def test_a_beat_neither_counts_a_death_nor_reuses_the_step_to_forget(store, stuck, after_a_break):
    after_a_break(lambda: reopen(store).beat([stuck]))
    store.thread("t").retry(break_claim=True, step="first")
    assert store.beat([stuck]).outcomes == {"done": 1}
    assert (notes(), records(store, "t", "fail")) == (["first", "first"], [])


def test_another_beat_does_not_take_a_timeout_for_a_death(store, after_a_break):
    go = Event()
    job = castore.handler("job", timeout=0.01, retry=castore.Retry(attempts=1))(lambda: go.wait())
    thread = store.stage(job, thread="t")
    after_a_break(lambda: reopen(store).beat([job]))
    with ThreadPoolExecutor(1) as pool:
        store.beat([job], executor=pool)
        go.set()
    assert thread.info().cause.startswith("castore.TimedOut")
