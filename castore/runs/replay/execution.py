"""Driving a step's call, sync or async."""

import heapq
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from castore.runs.replay.calls import Call
from castore.system import clock

if TYPE_CHECKING:
    import asyncio

_CANCELLED = "asyncio.exceptions.CancelledError"
_CANCEL_SLACK_S = 60
_TURN_GAP = 8  # loop iterations, enough for whoever awaits one result to have acted on it


def run_sync(call: Call, work: Callable[[], Any]) -> Any:
    if call.recorded:
        return call.replay()
    call.run.in_flight.add(call.slot)
    try:
        call.start()
        while True:
            try:
                with call:
                    result = work()
            except Exception as error:
                if (delay_s := call.fail(error)) is None:
                    raise
                clock.sleep(delay_s)
                call.start()
            else:
                return call.succeed(result)
    finally:
        call.run.in_flight.discard(call.slot)


async def run_async(call: Call, work: Callable[[], Any]) -> Any:
    """As `run_sync`, with the disk kept off the event loop."""
    import asyncio

    if call.recorded:
        return await _replay(call)
    call.run.in_flight.add(call.slot)
    task = asyncio.create_task(_live(call, work))
    task.add_done_callback(lambda _: call.run.in_flight.discard(call.slot))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError as error:
        if not call.scope.parked:  # else a task group is unwinding for a gate: let the work end
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                task.exception()  # too late to stop it, but its caller will never see the outcome
            call.note_failure(error)  # as under a timeout, which the handler may go on past
        raise


async def _live(call: Call, work: Callable[[], Any]) -> Any:
    from asyncio import sleep

    from castore.system.offloading import offload

    while True:
        await offload(call.start) if call.start_waits else call.start()
        try:
            with call:
                result = await work()
        except Exception as error:
            if (delay_s := await _to_the_end(call.fail, error)) is None:
                raise
            await sleep(delay_s)
        else:
            return await _to_the_end(call.succeed, result)


async def _to_the_end(record: Callable[[Any], Any], outcome: object) -> Any:
    """A thread can't be cancelled, so wait for it: no write may outlive its step."""
    import asyncio

    from castore.system.offloading import to_the_end

    writing = asyncio.ensure_future(to_the_end(record, outcome))
    try:
        return await asyncio.shield(writing)
    except asyncio.CancelledError:
        return await writing


async def _replay(call: Call) -> Any:
    import asyncio

    record, run = call.recorded, call.run
    assert record is not None
    if record.error and record.error.type == _CANCELLED:
        await asyncio.sleep(record.work_s + _CANCEL_SLACK_S)  # what cancelled it will again
        raise run.diverged(f"cancelled {call.slot!r} before, and now does not", call.slot)
    loop = asyncio.get_running_loop()
    if run.turnstile is None or run.turnstile.loop is not loop:
        run.turnstile = _Turnstile(loop)
    await run.turnstile.wait(record.at)
    return call.replay()


class _Turnstile:
    """Lets replays that are awaited together end in the order in which they were recorded."""

    def __init__(self, loop: "asyncio.AbstractEventLoop") -> None:
        self.loop = loop
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []

    def wait(self, at: int) -> "asyncio.Future[None]":
        if not self._waiting:
            self._tick(_TURN_GAP)
        heapq.heappush(self._waiting, (at, turn := self.loop.create_future()))
        return turn

    def _tick(self, left: int) -> None:
        if left:
            self.loop.call_soon(self._tick, left - 1)
            return
        if not (turn := heapq.heappop(self._waiting)[1]).done():
            turn.set_result(None)
        if self._waiting:
            self._tick(_TURN_GAP)
