"""The order in which sync steps end, where several threads call them.

As at the turnstile, each record holds its `turn`, and threads go on from their steps one at a time,
in that order. A thread has the floor until it calls its next step or runs out of work. It may be
busy with something of its own for long, so the others wait for it only briefly.

The workers of a map take turns by a `Rota`. A thread that an async handler has started, as with
`to_thread`, queues at the handler's turnstile.
"""

import heapq
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from castore.runs.replay import pools, position
from castore.schema import records as r

if TYPE_CHECKING:
    from castore.runs.replay.calls import Call
    from castore.runs.replay.turnstile import Turnstile

_FLOOR_S = 0.1
_WORKER_S = 30.0  # for a worker that an earlier attempt saw get to a step first
_BLOCKED_LOOP_S = 1.0


class _Mine(threading.local):
    worker: "Worker | None" = None
    leave_floor: Callable[[], None] | None = None


_mine = _Mine()


class Turn(Protocol):
    def take(self) -> None:
        """For a call whose work has just ended."""

    def wait(self) -> None:
        """Once its record has been written; or in a replay, before its record is used."""


def turn_for(call: "Call") -> Turn | None:
    """None for a call that has no other thread's to race with."""
    run, worker = call.run, _mine.worker
    if not isinstance(call.caller, threading.Thread):
        return None
    if worker and worker.rota is run.rota:
        return _OnRota(call, worker)
    if call.caller is call.scope.owner:
        return None
    return _AtTurnstile(call, run.turnstile) if run.turnstile else _OnRota(call, None)


def patience_for(record: r.Call) -> float:
    """How long a replayed call waits for one that ended before it, and has not been made yet."""
    return min(2 * (record.work_s if isinstance(record, r.Step) else 0) + 0.1, _WORKER_S)


def rest() -> None:
    """This thread has no more of the handler's code to run for now."""
    leave, _mine.leave_floor = _mine.leave_floor, None
    if leave:
        leave()


class Rota:
    """`turns` are those that are on record."""

    def __init__(self, turns: Iterable[int]) -> None:
        self._mutex = threading.RLock()
        self._recorded = sorted(turns, reverse=True)
        self._queue: list[tuple[int, int, threading.Condition]] = []
        self._busy: set[object] = set()  # the workers that are between steps
        self._floor: object = None
        self._floor_s, self._floor_until = _FLOOR_S, 0.0
        self._worker_s, self.blocked_loop_s = _WORKER_S, _BLOCKED_LOOP_S
        self.jobs = pools.Jobs()

    def hire(self, count: int) -> "list[Worker]":
        """They count as busy from now, so that none is overtaken before it has started."""
        workers = [Worker(self) for _ in range(count)]
        self._busy.update(workers)
        return workers

    def join_queue(self, turn: Callable[[], int]) -> tuple[int, threading.Condition]:
        with self._mutex:
            number, called = turn(), threading.Condition(self._mutex)
            heapq.heappush(self._queue, (number, id(called), called))
        return number, called

    def wait(
        self, called: threading.Condition, who: object, stranger_s: float | None, alone: bool
    ) -> None:
        """A stranger is no worker, so the rota can't tell whether others like it are to come.

        With `alone`, it waits for every busy worker: it is about to change what they may read.
        """
        with self._mutex:
            self.rest(who)
            began = time.monotonic()
            while True:
                if self._queue[0][2] is not called:
                    called.wait()
                    began = time.monotonic()
                elif (wait_s := self._hold_up(began, stranger_s, alone)) > 0:
                    called.wait(wait_s)
                else:
                    break
            turn = heapq.heappop(self._queue)[0]
            while self._recorded and self._recorded[-1] <= turn:
                self._recorded.pop()
            self._floor, self._floor_until = who, time.monotonic() + self._floor_s
            if stranger_s is None:
                self._busy.add(who)
            self._call_first()

    def _hold_up(self, began: float, stranger_s: float | None, alone: bool) -> float:
        """How much longer the first in the queue waits. Each wait in vain halves the next."""
        now, is_early = time.monotonic(), self._recorded and self._recorded[-1] < self._queue[0][0]
        if is_early and stranger_s is not None and now < began + stranger_s:
            return began + stranger_s - now
        if (is_early or alone) and self._busy:
            if now < began + self._worker_s:
                return began + self._worker_s - now
            self._worker_s /= 2
        if self._floor is not None:
            if now < self._floor_until:
                return self._floor_until - now
            self._floor_s /= 2
        return 0.0

    def rest(self, who: object) -> None:
        with self._mutex:
            self._busy.discard(who)
            if self._floor is who:
                self._floor = None
            self._call_first()

    def _call_first(self) -> None:
        if self._queue:
            self._queue[0][2].notify()


class Worker:
    """One thread of a map."""

    def __init__(self, rota: Rota) -> None:
        self.rota = rota

    def rest(self) -> None:
        self.rota.rest(self)

    @contextmanager
    def working(self) -> Iterator[None]:
        _mine.worker, _mine.leave_floor = self, self.rest
        try:
            yield
        finally:
            _mine.worker = _mine.leave_floor = None
            self.rest()


class _OnRota:
    def __init__(self, call: "Call", worker: Worker | None) -> None:
        self._call, self._worker, self._rota = call, worker, call.run.rota
        self._called: threading.Condition | None = None

    def take(self) -> None:
        self._call.record.turn, self._called = self._rota.join_queue(self._call.run.next_turn)

    def wait(self) -> None:
        call, rota, worker = self._call, self._rota, self._worker
        if (record := call.recorded) and record.turn:
            if not worker:
                rota.jobs.wait_until_wanted(patience_for(record))
            self._called = rota.join_queue(lambda: record.turn)[1]
        if self._called is None:
            return
        alone = record is not None and len(record.values) > 1  # it has changes to put back
        if worker:
            rota.wait(self._called, worker, None, alone)
            _mine.leave_floor = worker.rest
        else:
            rest()
            rota.wait(self._called, self, patience_for(record) if record else 0.0, alone)
            _hold_floor(lambda: rota.rest(self))


class _AtTurnstile:
    def __init__(self, call: "Call", turnstile: "Turnstile") -> None:
        from castore.runs.replay.turnstile import Ticket

        self._call, self._turnstile, self._ticket = call, turnstile, Ticket(call.slot)
        self._post = partial(_post, turnstile)

    def take(self) -> None:
        self._turnstile.ended(self._ticket, self._call.record)

    def wait(self) -> None:
        if not (self._call.recorded or self._ticket.turn):
            return
        is_in, is_awake = threading.Event(), threading.Event()
        self._ticket.on_let_in = is_in.set
        self._post(self._queue)
        rest()
        rota = self._call.run.rota
        # The handler may have blocked its loop to wait for this very thread.
        while self._post(is_awake.set) and not is_in.wait(rota.blocked_loop_s):
            if not is_awake.is_set():
                rota.blocked_loop_s = max(rota.blocked_loop_s / 2, 0.002)
                break
            is_awake.clear()
        self._post(self._turnstile.loop.call_later, _FLOOR_S, self._turnstile.leave, self._ticket)
        _hold_floor(lambda: self._post(self._turnstile.leave, self._ticket))

    def _queue(self) -> None:
        call, ticket = self._call, self._ticket
        ticket.ready, ticket.is_durable = True, call.slot in call.run.recorded
        if call.recorded:
            self._turnstile.replay(ticket, call.recorded)
        self._turnstile.kick()


def _hold_floor(leave: Callable[[], Any]) -> None:
    """Until this thread's next step, or until its pool has handed over what the thread gave."""
    _mine.leave_floor = leave
    pools.last_at_handover(leave)


def park_from_thread(turnstile: "Turnstile") -> None:
    """A gate has parked in this thread. Its task learns of that once the thread has unwound.

    The unwinding may take long, and a cancel that comes meanwhile is the handler's own.
    """

    def tell(news: Callable[[], None]) -> None:
        news() if position.running_loop() is turnstile.loop else _post(turnstile, news)

    begin, end = partial(tell, turnstile.parking.begin), partial(tell, turnstile.parking.end)
    pools.at_handover(end, before=begin)
    begin()  # for any other pool, and for a job that ends before its task waits for it
    end()


def _post(turnstile: "Turnstile", callback: Callable[..., object], *args: object) -> bool:
    with suppress(RuntimeError):  # the loop has been closed
        turnstile.loop.call_soon_threadsafe(callback, *args, context=Context())
        return True
    return False
