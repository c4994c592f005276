"""These fail when a pool changes the internals that show which future is a job's."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import anyio.to_thread
import pytest

from castore.runs.replay.pools import Jobs, at_handover, last_at_handover


def watch(seen):
    at_handover(partial(seen.append, "after"), before=partial(seen.append, "before"))


@pytest.mark.parametrize("to_thread", [asyncio.to_thread, anyio.to_thread.run_sync])
def test_a_pool_tells_of_the_end_of_a_job(to_thread):
    seen = []

    def job(depth=20):
        if depth:
            return job(depth - 1)
        watch(seen)
        return seen.append("job")

    asyncio.run(to_thread(job))
    assert seen == ["job", "before", "after"]


@pytest.mark.parametrize("to_thread", [asyncio.to_thread, anyio.to_thread.run_sync])
def test_a_job_of_many_steps_keeps_only_the_last_callback(to_thread):
    seen = []

    def job(name):
        for n in range(3):
            last_at_handover(partial(seen.append, f"{name}{n}"))

    async def both():
        await to_thread(job, "a")
        await to_thread(job, "b")

    asyncio.run(both())
    assert sorted(seen) == ["a2", "b2"]


def test_a_callback_that_is_added_late_comes_between():
    seen, has_watched, was_added = [], threading.Event(), threading.Event()

    def job():
        watch(seen)
        has_watched.set()
        was_added.wait()

    with ThreadPoolExecutor() as pool:
        future = pool.submit(job)
        has_watched.wait()
        future.add_done_callback(lambda _: seen.append("told"))
        was_added.set()
    assert seen == ["before", "told", "after"]


def test_a_plain_thread_has_no_handover():
    seen = []
    (thread := threading.Thread(target=lambda: (watch(seen), seen.append("job")))).start()
    thread.join()
    assert seen == ["job"]


WAYS_TO_WANT = {
    "result": lambda _, future: future.result(),
    "wait": lambda _, future: wait([future]),
    "callback": lambda _, future: future.add_done_callback(id),
    "shutdown": lambda pool, _: pool.shutdown(),
}


@pytest.mark.parametrize("way", WAYS_TO_WANT)
def test_a_job_goes_on_once_it_is_wanted(monkeypatch, way):
    monkeypatch.setattr("castore.runs.replay.pools._PATIENCE_S", 60)
    jobs, went_on = Jobs(), threading.Event()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(lambda: jobs.wait_until_wanted(60) or went_on.set())
        assert not went_on.wait(0.05)
        threading.Thread(target=WAYS_TO_WANT[way], args=(pool, future)).start()
        assert went_on.wait(30)


def test_a_job_that_nobody_wants_goes_on_in_the_end():
    went_on = threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: Jobs().wait_until_wanted(0.01) or went_on.set())
        assert went_on.wait(30)
