"""A cancel that unwinds, among tasks, failures and handlers that swallow it."""

import asyncio

import pytest

import castore
from tests.helpers import note, notes

effect = castore.step(name="effect")(note)


@castore.step
async def slowly(what, delay=0):
    await asyncio.sleep(delay)
    note(what)


def cancelled(store, job, expected=castore.Waiting):
    with pytest.raises(expected):
        store.run(job, thread="t")
    store.thread("t").cancel(unwind=True)
    with pytest.raises(castore.Cancelled):
        store.run(job, thread="t")
    return notes()


async def gathered(branches):
    await asyncio.gather(*branches)


async def grouped(branches):
    async with asyncio.TaskGroup() as group:
        for each in branches:
            group.create_task(each)


async def gathered_in_a_map(branches):
    await castore.map(lambda _: gathered(branches), [0])


@pytest.mark.parametrize("together", [gathered, grouped, gathered_in_a_map])
def test_a_branch_that_unwinds_first_does_not_cut_another_short(store, together):
    async def branch(n):
        try:
            castore.ask("go", n)
        finally:
            await slowly(f"unbook {n}", 0.03 * n)
            await slowly(f"refund {n}")

    async def job():
        await together([branch(0), branch(1)])

    assert sorted(cancelled(store, job)) == ["refund 0", "refund 1", "unbook 0", "unbook 1"]


def test_a_task_that_waits_for_something_else_unwinds_too(store):
    async def worker():
        await slowly("open")
        try:
            ready.set()
            await asyncio.Event().wait()
        finally:
            await slowly("close")

    async def job():
        nonlocal ready
        ready, task = asyncio.Event(), asyncio.create_task(worker())
        await ready.wait()
        castore.ask("go")
        await task

    ready = None
    assert cancelled(store, job) == ["open", "close"]


def test_a_timeout_in_the_cleanup_still_rings(store):
    async def job():
        try:
            castore.ask("go")
        finally:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(slowly("never", 3600), 0.01)
            await slowly("gave up")

    assert cancelled(store, job) == ["gave up"]


@pytest.mark.parametrize("in_a_map", [False, True])
def test_a_refund_that_was_due_is_still_made(store, in_a_map):
    down = [True]
    ship = castore.step(name="ship")(lambda: {}["no stock"])
    refund = castore.step(name="refund")(lambda _: 1 / 0 if down and down.pop() else note("refund"))

    def job():
        try:
            ship()
        except KeyError:
            castore.map(refund, [1]) if in_a_map else refund(1)
            raise

    assert cancelled(store, job, ZeroDivisionError) == ["refund"]


def test_a_handler_that_has_swallowed_one_cancel_gets_the_next(store):
    def job():
        for n in range(2):
            try:
                castore.ask("ship")
            except Exception:
                effect(f"skipped {n}")

    for _ in range(2):
        with pytest.raises(castore.Waiting):
            store.run(job, thread="t")
        store.thread("t").cancel(unwind=True)
    with pytest.raises(castore.Cancelled):
        store.run(job, thread="t")
    assert notes() == ["skipped 0", "skipped 1"]


def test_but_a_second_cancel_does_not_cut_a_cleanup_short(store):
    def job():
        try:
            castore.ask("ship")
        finally:
            effect(castore.ask("refund how much?"))

    for _ in range(3):
        with pytest.raises(castore.Waiting):
            store.run(job, thread="t")
        store.thread("t").cancel(unwind=True)
    store.thread("t").answer("refund how much?", "all")
    with pytest.raises(castore.Cancelled):
        store.run(job, thread="t")
    assert notes() == ["all"]


def test_an_abort_in_a_map_is_not_hidden_by_another_items_error(store):
    @castore.step
    def check(n):
        raise castore.Abort("fraud") if n else ConnectionError()

    with pytest.raises(castore.Abort):
        store.run(lambda: castore.map(check, [0, 1]), thread="t")
    assert store.thread("t").status == "aborted"
