"""The order in which things happen to an async handler.

Left alone, an event loop wakes a handler whenever a step ends or a timer rings, and which of two
wins a race depends on the moment. So both go through a turnstile, which lets one in at a time, and
the next only when the handler's tasks have done all that they can. What the handler does then
depends on the order alone.

Each step's record holds its `turn`, and the `timers` that came before it. A replay follows that
script: it rings those timers at once, and holds back any other, and any new step, until it is over.

Only asyncio's own loop shows what is ready to run. On another, such as uvloop, the turnstile waits
a fixed number of ticks.
"""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any, NamedTuple

from castore.runs.replay import position, timers
from castore.runs.replay.parking import Parking
from castore.runs.replay.rota import patience_for
from castore.runs.replay.run import Run
from castore.runs.replay.timers import Timer, Timers
from castore.schema import records as r

_TICKS_MAX = 1000  # for a handler that is never still, as when it polls with `sleep(0)`
_BLIND_TICKS = 200


class Ticket:
    """One call's place in the queue. When it is let in, it has the floor until `leave`."""

    def __init__(self, slot: str = "", *, ready: bool = False) -> None:
        self.slot, self.ready = slot, ready
        self.turn = self.after_timers = 0
        self.is_in = self.is_gone = self.is_durable = False
        self.on_let_in: Callable[[], None] | None = None  # for a thread, which can't await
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
        if self.on_let_in:
            self.on_let_in()


class _Cue(NamedTuple):
    turn: int
    at: int
    slot: str


class Turnstile:
    """`prefix` is that of the scope which started the loop."""

    def __init__(self, run: Run, prefix: str = "", earlier: "Turnstile | None" = None) -> None:
        self._run, self._prefix, self.loop = run, prefix, asyncio.get_running_loop()
        self._context = Context()  # its own callbacks are not the handler's
        self.timers = Timers(run.timer_counts, self.kick, self._came_due)
        self._records: dict[str, r.Call] = earlier._records if earlier else run.script(prefix)
        self._script: list[_Cue] = (
            earlier._script
            if earlier
            else sorted(_Cue(each.turn, each.at, each.slot) for each in self._records.values())
        )
        self._to_ring: tuple[str, deque[timers.Name]] = ("", deque())  # before that slot's turn
        self._replays: dict[str, Ticket] = {}  # that are ready for their turn
        self._starts: list[Ticket] = []
        self._solos: deque[Ticket] = deque()
        self._live: deque[Ticket | Timer] = deque()
        self._when_still: list[Callable[[], object]] = []
        self._unrecorded = timers.Unrecorded()
        self._timers_let_in = 0
        self._floor: Ticket | None = None
        self._ticks, self._is_ticking = 0, False
        self._patience: asyncio.TimerHandle | None = None
        self._is_patient = self._has_same_timers = True
        self.parking = Parking(self.when_still, self._is_handlers_context)
        self.is_sparing = self.is_closed = False
        self.calls = 0  # that tasks are waiting for
        self.kick()

    @classmethod
    def of(cls, run: Run) -> "Turnstile":
        """The run's turnstile for the running loop. A sync handler may start loops of its own."""
        loop = asyncio.get_running_loop()
        if loop not in run.turnstiles:
            here = position.current.get()
            prefix, earlier = here.scope.prefix if here else "", None
            with run.mutex:
                for old in [each for each in run.turnstiles.values() if each.loop.is_closed()]:
                    if old._prefix == prefix:  # the new loop goes on with its script
                        earlier = run.turnstiles.pop(old.loop)
                    elif not old._script:
                        del run.turnstiles[old.loop]
                new = run.turnstiles[loop] = cls(run, prefix, earlier)
            new.timers.adopt(filter(new._is_handlers, getattr(loop, "_scheduled", ())))
        return run.turnstiles[loop]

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

    def ended(self, ticket: Ticket, record: r.Call) -> None:
        """Give the next turn to a call whose work is over. It is let in once it is `ready`.

        This alone may be called from another thread.
        """
        with self._run.mutex:
            ticket.turn = record.turn = self._run.next_turn()
            ticket.after_timers = self._unrecorded.total
            record.timers = self._unrecorded.spelled(ticket.after_timers)
            self._live.append(ticket)

    def when_still(self, callback: Callable[[], object]) -> None:
        self._when_still.append(callback)
        self.kick()

    def spare(self, _: object) -> None:
        """A task that unwinds has ended. The cancels that its group has just sent are void."""
        self.is_sparing = True
        self.loop.call_soon(setattr, self, "is_sparing", False, context=self._context)

    def stamp(self, record: r.Call, *, durable: bool = True) -> None:
        """Note in a sync call's record the timers that led to it."""
        with self._run.mutex:
            if rung := self._unrecorded.spelled(self._timers_let_in):
                record.turn, record.timers = self._run.next_turn(), rung
                self._unrecorded.forget(self._timers_let_in if durable else 0)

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
        self.timers.release()
        self.is_closed = True
        if self._patience:
            self._patience.cancel()
        self.kick()

    # Letting things in.

    def kick(self) -> None:
        if not self._is_ticking and not self.loop.is_closed():
            self._is_ticking = True
            self.loop.call_soon(self._tick, context=self._context)

    def _is_handlers(self, handle: Any) -> bool:
        return self._is_handlers_context(handle._context)

    def _is_handlers_context(self, context: Context) -> bool:
        here = context.get(position.current)
        return here is not None and here.step is None and here.scope.run is self._run

    def _came_due(self, timer: Timer) -> None:
        with self._run.mutex:
            self._unrecorded.add(timer.name)
            self._live.append(timer)
        self.kick()

    def _tick(self) -> None:
        self._is_ticking = False
        if self.parking.is_under_way:
            self.parking.look(is_blind=bool(self._floor))
        if self._floor:
            return
        self._ticks += 1
        if not self._is_still():
            self.kick()
            return
        self._ticks = 0
        self._run.sharing.handler_rests()
        while self._when_still:
            self._when_still.pop()()
        if self._let_one_in():
            self._run.sharing.handler_goes_on()
            self.kick()

    def _is_still(self) -> bool:
        ready = getattr(self.loop, "_ready", None)
        if ready is None:
            return self._ticks > _BLIND_TICKS
        return not any(map(self._is_handlers, list(ready))) or self._ticks > _TICKS_MAX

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
                self._timers_let_in += 1
                if first.ring():
                    return True
            elif not first.ready or self._replays:
                return False
            else:
                self._live.popleft()
                with self._run.mutex:
                    self._unrecorded.forget(first.after_timers if first.is_durable else 0)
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
            unset = self._timers_before(record)
            if unset and self.timers.ring(unset[0]):
                self._renew_patience()
                return True
            is_past = self._needs_no_ticket(record)
            if unset and not is_past and self._has_same_timers and self._waits_for(record):
                return False
            if any(map(self.timers.ring, unset)):
                return True
            if (ticket := self._replays.pop(slot, None)) or is_past:
                self._has_same_timers &= not unset
                self._renew_patience()
            elif not self._replays or self._waits_for(record):
                return False
            del self._records[heapq.heappop(self._script).slot]
            if ticket and self._give_floor(ticket):
                return True
        return False

    def _timers_before(self, record: r.Call) -> deque[timers.Name]:
        """Those that have yet to ring."""
        if self._to_ring[0] != record.slot:
            self._to_ring = record.slot, deque(timers.names(record.timers))
        left = self._to_ring[1]
        while left and self.timers.is_past(left[0]):
            left.popleft()
        return left

    def _needs_no_ticket(self, record: r.Call) -> bool:
        """A sync call that did not wait here, and has been made."""
        is_awaited = isinstance(record, r.Step) and record.awaited
        queues = self._run.turnstile is self and record.slot in self._run.from_threads
        return not is_awaited and not queues and record.slot in self._run.used

    def _waits_for(self, record: r.Call) -> bool:
        """The next in the script has not been called, or a timer before it has not been set.

        The handler may be waiting for something of its own, such as a thread. The first time, that
        took less than the steps that are waiting did. After so long, the code is taken to have
        changed.
        """
        if self.is_closed:
            return False
        if self._is_patient and not self._patience:
            later = [self._records[slot] for slot in self._replays] or [record]
            self._patience = self.loop.call_later(
                min(map(patience_for, later)), self._lose_patience, context=self._context
            )
        return self._is_patient

    def _lose_patience(self) -> None:
        self._patience, self._is_patient = None, False
        self.kick()

    def _renew_patience(self) -> None:
        if self._patience:
            self._patience.cancel()
        self._patience, self._is_patient = None, True
