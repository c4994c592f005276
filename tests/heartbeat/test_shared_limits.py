"""A limit that a handler shares with its steps, or with entries that are not ready."""

import asyncio
import time
from itertools import accumulate, pairwise
from threading import Event

import pytest

import castore
from castore import Limit
from castore.runs import limits
from tests.helpers import note, notes, records, wait_for


def busy(_=None):
    note(1)
    time.sleep(0.02)
    note(-1)


def by_beat(store, job):
    store.stage(job, thread="t")
    store.beat([job])


WAYS = {
    "run": lambda store, job: store.run(job, thread="t"),
    "arun": lambda store, job: asyncio.run(store.arun(job, thread="t")),
    "beat": by_beat,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("places", [1, 2])
def test_steps_take_turns_in_their_handlers_place(store, way, places):
    limit = Limit("v", concurrency=places)
    call = castore.step(limit=limit)(busy)
    WAYS[way](store, castore.handler("job", limit=limit)(lambda: castore.map(call, range(4))))
    assert (store.thread("t").status, len(records(store, "t", "attempt"))) == ("done", 1)
    assert len(notes()) == 8 and max(accumulate(map(int, notes()))) <= places
    assert limits.usage(store._root)[0].in_use == 0


def test_a_step_that_runs_on_keeps_the_place_that_it_was_lent(store):
    limit, go = Limit("v", concurrency=1), Event()
    hang = castore.step(limit=limit, timeout=0.01)(lambda: go.wait())
    with pytest.raises(castore.TimedOut):
        store.run(castore.handler("job", limit=limit)(lambda: hang()), thread="t")
    assert limits.usage(store._root)[0].in_use == 1
    go.set()
    wait_for(lambda: limits.usage(store._root)[0].in_use == 0)


def test_a_handler_leaves_the_rate_to_the_step_that_it_comes_back_for(store, clock):
    limit, starts = Limit("v", concurrency=4, rate="1/min"), []
    call = castore.step(limit=limit)(lambda: starts.append(clock.time))
    job = castore.handler("job", limit=limit)(lambda: [call(), call()])
    thread = store.stage(job, thread="t")
    for _ in range(3):
        store.beat([job])
        clock.advance(62)
    assert (thread.status, len(records(store, "t", "attempt"))) == ("done", 3)
    assert [round(later - first) for first, later in pairwise(starts)] == [62]


def test_an_entry_that_is_not_ready_uses_none_of_the_rate(store):
    job = castore.handler("job", ready=bool, limit=Limit("v", rate="1/h"))(lambda is_ready: None)
    for name, is_ready in [("no", False), ("yes", True), ("later", True)]:
        store.stage(job, is_ready, thread=name)
    assert store.beat([job]).started == ["yes"]


def test_a_sibling_that_ends_just_after_a_refusal_does_not_park_the_run(store, monkeypatch):
    refusals, take = [], limits.Place.take
    enough, ended = Event(), Event()

    def slow_to_answer(place):
        if wait_s := take(place):
            refusals.append(wait_s)
            if len(refusals) == 3:
                enough.set()
                ended.wait()
        return wait_s

    monkeypatch.setattr(limits.Place, "take", slow_to_answer)
    call = castore.step(limit=Limit("v", concurrency=1))(lambda _: enough.wait())
    by_beat(
        store, castore.handler("job")(lambda: castore.map(lambda n: (call(n), ended.set()), [0, 1]))
    )
    assert (store.thread("t").status, len(records(store, "t", "attempt"))) == ("done", 1)
