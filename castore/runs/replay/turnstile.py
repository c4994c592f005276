"""The order in which things happen to an async handler.

Left alone, an event loop wakes a handler whenever a step ends or a timer rings, and which of two
wins a race depends on the moment. So both go through a turnstile, which lets one in at a time, and
the next only when the handler's tasks have done all that they can. What the handler does then
depends on the order alone.

Each step's record holds its `turn`, and the `timers` that came before it. A replay follows that
script: it rings those timers at once, and holds back any other, and any new step, until it is over.

Only asyncio's own loop shows what is ready to run and which timers are set. On another, such as
uvloop, the turnstile waits a fixed number of ticks, and timers go by the clock.
"""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any, NamedTuple

from castore.runs.replay import position
from castore.runs.replay.run import Run
from castore.runs.replay.timers import Timer, Timers
from castore.schema import records as r

_TICKS_MAX = 1000  # for a handler that is never still, as when it polls with `sleep(0)`
_BLIND_TICKS = 200
_PATIENCE_MAX_S = 5.0


class Ticket:
    """One call's place in the queue. When it is let in, it has the floor until `leave`."""

    def __init__(self, slot: str = "", *, ready: bool = False) -> None:
        self.slot, self.ready = slot, ready
        self.turn = 0
        self.timers: list[str] = []
        self.is_in = self.is_gone = self.is_durable = False
        self._woken: asyncio.Future[None] | None = None

    async def wait(self) -> None:
        """A cancel does not cost it its place."""
        if not self.is_in:
            self._woken = asyncio.get_running_loop().create_future()
            await self._woken

    def let_in(self) -> None:
        self.is_in = True
        if self._woken and not self._woken.done():
            self._woken.set_result(None)


class _Cue(NamedTuple):
    turn: int
    at: int
    slot: str


class Turnstile:
    def __init__(self, run: Run, script: Iterable[r.Call] = ()) -> None:
        self._run, self._loop = run, asyncio.get_running_loop()
        self._context = Context()  # its own callbacks are not the handler's
        self._timers = Timers(self._is_handlers, self._rang)
        self._records = {each.slot: each for each in script}
        self._script = sorted(
            _Cue(each.turn, each.at, each.slot) for each in self._records.values()
        )
        self._replays: dict[str, Ticket] = {}  # that are ready for their turn
        self._starts: list[Ticket] = []
        self._solos: deque[Ticket] = deque()
        self._live: deque[Ticket | Timer] = deque()
        self._when_still: list[Callable[[], None]] = []
        self._unrecorded: dict[str, Timer] = {}  # that have rung, and that no record has yet
        self._floor: Ticket | None = None
        self._ticks, self._is_ticking = 0, False
        self._patience: asyncio.TimerHandle | None = None
        self._is_patient = True
        self.is_parking = self.is_closed = False
        self.kick()

    @classmethod
    def of(cls, run: Run) -> "Turnstile":
        """The run's turnstile for the running loop. A sync handler may start loops of its own."""
        loop = asyncio.get_running_loop()
        if loop not in run.turnstiles:
            run.turnstiles[loop] = cls(run)
        found: Turnstile = run.turnstiles[loop]
        return found

    # What a call asks for.

    def replay(self, ticket: Ticket, record: r.Call) -> None:
        if record.slot not in self._records:
            self._records[record.slot] = record
            heapq.heappush(self._script, _Cue(record.turn, record.at, record.slot))
        if ticket.ready:
            self._replays[record.slot] = ticket
        self.kick()

    def start(self) -> Ticket:
        """For new work, which is let in with no floor to leave."""
        self._starts.append(ticket := Ticket(ready=True))
        self.kick()
        return ticket

    def solo(self) -> Ticket:
        """For work off the loop, during which nothing else may happen to the handler."""
        self._solos.append(ticket := Ticket(ready=True))
        self.kick()
        return ticket

    def ended(self, ticket: Ticket) -> None:
        """Give the next turn to a call whose work is over. It is let in once it is `ready`."""
        ticket.turn, ticket.timers = self._run.next_turn(), list(self._unrecorded)
        self._live.append(ticket)

    def when_still(self, callback: Callable[[], None]) -> None:
        self._when_still.append(callback)
        self.kick()

    def park(self) -> None:
        """Until the handler is still, a cancel is only a task group unwinding for the gate."""
        self.is_parking = True
        self.when_still(lambda: setattr(self, "is_parking", False))

    def stamp(self, record: r.Call, *, durable: bool = True) -> None:
        """Note in a sync call's record the timers that led to it."""
        if rung := [id for id, timer in self._unrecorded.items() if timer.has_rung]:
            record.turn, record.timers = self._run.next_turn(), rung
            self._forget(rung if durable else [])

    def leave(self, ticket: Ticket) -> None:
        """Call this however the wait for a ticket has ended."""
        ticket.is_gone = True
        if self._replays.get(ticket.slot) is ticket:
            del self._replays[ticket.slot]
        if self._floor is ticket:
            self._floor = None
        self.kick()

    def close(self) -> None:
        """Timers that outlive the attempt go by the clock again."""
        self._timers.release()
        self.is_closed = True
        if self._patience:
            self._patience.cancel()
        self.kick()

    # Letting things in.

    def kick(self) -> None:
        if not self._is_ticking and not self._loop.is_closed():
            self._is_ticking = True
            self._loop.call_soon(self._tick, context=self._context)

    def _is_handlers(self, handle: Any) -> bool:
        here = handle._context.get(position.current)
        return here is not None and here.step is None and here.scope.run is self._run

    def _rang(self, timer: Timer) -> None:
        if len(self._unrecorded) < _TICKS_MAX:
            self._unrecorded[timer.id] = timer
        self._live.append(timer)
        self.kick()

    def _forget(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._unrecorded.pop(id, None)

    def _tick(self) -> None:
        self._is_ticking = False
        if self._floor:
            return
        self._ticks += 1
        if not self._is_still():
            self.kick()
            return
        self._ticks = 0
        self._timers.adopt(getattr(self._loop, "_scheduled", ()))
        while self._when_still:
            self._when_still.pop()()
        if self._let_one_in():
            self.kick()

    def _is_still(self) -> bool:
        ready = getattr(self._loop, "_ready", None)
        if ready is None:
            return self._ticks > _BLIND_TICKS
        ours = list(filter(self._is_handlers, list(ready)))
        self._timers.adopt(each for each in ours if isinstance(each, asyncio.TimerHandle))
        return not ours or self._ticks > _TICKS_MAX

    def _let_one_in(self) -> bool:
        while self._solos:
            if self._give_floor(self._solos.popleft()):
                return True
        if self._follow_script():
            return True
        if self._starts and not self._replays:
            starts, self._starts = self._starts, []
            for ticket in starts:
                ticket.let_in()
            return True
        while self._live:
            first = self._live[0]
            if isinstance(first, Timer):
                self._live.popleft()
                if first.ring():
                    return True
            elif not first.ready or self._replays:
                return False
            else:
                self._live.popleft()
                self._forget(first.timers if first.is_durable else [])
                if self._give_floor(first):
                    return True
        return False

    def _give_floor(self, ticket: Ticket) -> bool:
        if not ticket.is_gone:
            self._floor = ticket
            ticket.let_in()
        return not ticket.is_gone

    def _follow_script(self) -> bool:
        while self._script:
            record = self._records[slot := self._script[0].slot]
            if any(map(self._timers.ring, record.timers)):
                self._forget(record.timers)
                return True
            ticket = self._replays.pop(slot, None)
            is_sync = not (isinstance(record, r.Step) and record.awaited) and slot in self._run.used
            if ticket or is_sync:
                self._is_patient = True
                if self._patience:
                    self._patience.cancel()
                    self._patience = None
            elif not self._replays or self._waits_for_it():
                return False
            del self._records[heapq.heappop(self._script).slot]
            if ticket and self._give_floor(ticket):
                return True
        return False

    def _waits_for_it(self) -> bool:
        """The next in the script has not been called, and a later one has.

        The handler may be waiting for something of its own, such as a thread. The first time, that
        took less than the later step did. After so long, the code is taken to have changed.
        """
        if self.is_closed:
            return False
        if self._is_patient and not self._patience:
            later = (self._records[slot] for slot in self._replays)
            work_s = min(each.work_s if isinstance(each, r.Step) else 0 for each in later)
            self._patience = self._loop.call_later(
                min(work_s + 0.05, _PATIENCE_MAX_S), self._lose_patience, context=self._context
            )
        return self._is_patient

    def _lose_patience(self) -> None:
        self._patience, self._is_patient = None, False
        self.kick()
