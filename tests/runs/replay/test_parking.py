"""A cancel that only comes of the run's parking is not recorded as the handler's own."""

import asyncio
import contextlib
import time

import pytest

import castore
from castore.runs.replay.run import pausing
from tests.helpers import note, notes, records


@castore.step
async def pay():
    note("began")
    await asyncio.sleep(0.2)  # to outlast the unwinding; if it does not, the test still passes
    note("paid")


@castore.step
async def quick():
    await asyncio.sleep(0.02)


@castore.step
async def endless():
    await asyncio.Event().wait()


async def gate():
    await quick()
    castore.ask("ok")


@contextlib.asynccontextmanager
async def closing_slowly():
    try:
        yield
    finally:
        await asyncio.to_thread(time.sleep, 0.01)
        await asyncio.sleep(0.01)


async def slowly(work):
    async with closing_slowly():
        await work


async def group(*branches):
    async with asyncio.TaskGroup() as tasks:
        for each in branches:
            tasks.create_task(each)


async def late(call):
    """Calls once the handler has parked."""
    await quick()
    await quick()
    await call()


async def sync_step():
    castore.step(name="sync")(lambda: None)()


async def gate_in_a_thread():
    await quick()
    await asyncio.to_thread(castore.ask, "ok")


async def cancels_by_hand():
    task = asyncio.ensure_future(pay())
    try:
        await slowly(gate())
        await task
    finally:
        task.cancel()


async def closes_inside_the_group():
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(pay())
        await slowly(asyncio.sleep(60) if not notes("answered") else asyncio.sleep(0))


SHAPES = {
    "a late step": lambda: asyncio.gather(gate(), group(pay(), late(quick))),
    "a late sync step": lambda: asyncio.gather(gate(), group(pay(), late(sync_step))),
    "the gate's task closes slowly": lambda: group(pay(), slowly(gate())),
    "its thread's task does": lambda: group(pay(), slowly(gate_in_a_thread())),
    "its parent does": lambda: group(pay(), slowly(group(gate()))),
    "its sibling does": lambda: group(gate(), closes_inside_the_group()),
    "by hand": cancels_by_hand,
}


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_step_under_way_ends_and_is_reused(store, shape, loop):
    run = pytest.importorskip(loop).run

    async def job():
        await SHAPES[shape]()
        return "done"

    with pytest.raises(castore.Waiting):
        run(store.arun(job, thread="t"))
    assert notes() == ["began", "paid"]
    assert not any(each.get("dropped") for each in records(store, "t", "step"))
    note("yes", "answered")
    store.thread("t").answer("ok", True)
    assert store.run(job, thread="t") == "done"
    assert notes() == ["began", "paid"]


def test_a_pause_that_turns_a_step_away_spares_its_sibling(store):
    async def told_to_pause():
        await quick()
        pausing.set()
        await quick()

    async def job():
        await group(pay(), told_to_pause())

    try:
        with pytest.raises(castore.Waiting):
            store.run(job, thread="t")
    finally:
        pausing.clear()
    assert notes() == ["began", "paid"]


def test_a_late_call_of_a_parked_handler_is_no_error_for_it_to_catch(store):
    async def careful():
        try:
            await late(quick)
        except Exception as error:
            note(repr(error))

    async def job():
        await asyncio.gather(gate(), careful(), pay())

    with pytest.raises(castore.Waiting):
        store.run(job, thread="t")
    assert (notes(), store.thread("t").status) == (["began", "paid"], "waiting")


def test_a_timeout_still_cancels_while_another_task_unwinds(store):
    async def impatient():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(endless(), 0.1)

    async def job():
        other = asyncio.ensure_future(impatient())
        try:
            await gate()
        finally:
            await other

    with pytest.raises(castore.Waiting):
        store.run(job, thread="t")
    store.thread("t").answer("ok", True)
    store.run(job, thread="t")
    dropped = [each["name"] for each in records(store, "t", "step") if each.get("dropped")]
    assert dropped == ["endless"]
