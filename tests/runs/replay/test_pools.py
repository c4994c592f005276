"""These fail when a pool changes the internals that show which future is a job's."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio.to_thread
import pytest

from castore.runs.replay.pools import at_handover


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
