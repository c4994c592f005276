"""Runs that talk to each other with no daemon, and a cleanup that fails."""

import asyncio

import pytest

import castore


def listen():
    return castore.receive("news")


def tell(name):
    return castore.Store("store").thread(name).send("news", "good")


def from_a_child():
    castore.spawn(tell, castore.current_run().thread)
    return listen()


def between_siblings():
    listener = castore.spawn(listen)
    return castore.gather([listener, castore.spawn(tell, listener.thread.name)])[0]


@pytest.mark.parametrize("job", [from_a_child, between_siblings])
def test_a_family_that_exchanges_messages_needs_no_daemon(store, job):
    assert store.run(job, thread="sync") == "good"
    assert asyncio.run(store.arun(job, thread="async")) == "good"


def test_a_refund_that_keeps_failing_after_a_cancel_runs_out_of_attempts(store):
    ship, refund = (castore.step(name=name)(lambda: 1 / 0) for name in ("ship", "refund"))

    @castore.handler("job", retry=castore.Retry(attempts=2, delay=0))
    def job():
        try:
            ship()
        except ZeroDivisionError:
            refund()

    with pytest.raises(ZeroDivisionError):
        store.run(job, thread="t")
    store.thread("t").cancel(unwind=True)
    for _ in range(3):
        store.beat([job])
    assert store.thread("t").status == "stalled"
