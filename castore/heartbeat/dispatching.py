"""Handing due entries to the crew, watching over their attempts, and counting how they ended."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

from castore.errors import Error
from castore.heartbeat import presence, settling, tickets
from castore.heartbeat.agenda import Agenda, Entry
from castore.heartbeat.app import App
from castore.heartbeat.crews import Crew
from castore.heartbeat.heaps import Heap
from castore.heartbeat.ledger import Tally
from castore.heartbeat.queue import Kind, Queue
from castore.heartbeat.throttles import Needs
from castore.runs.handlers import FALLBACK, Handler
from castore.runs.lifecycle import starting
from castore.runs.replay.run import timed_out
from castore.schema import records as r
from castore.storage import access
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.system import clock, host

GRACE_S = 30.0

_LATE_S = 0.5  # an attempt gets this long past its timeout to fail by itself
_SKIPPED_REST_S, _ERROR_REST_S = 0.25, 1.0
_PRESENCE_S = 0.5


@dataclass(eq=False)
class _Out:
    """A ticket that the crew has."""

    entry: Entry
    future: "Future[str]"
    needs: Needs | None
    timeout_s: float | None
    give_up_at: float = math.inf  # once it has been cancelled or ousted; by the monotonic clock
    was_killed: bool = False
    cause: Exception | None = None  # if that was its own fault

    def has(self, entry: Entry | None) -> bool:
        """Whether the thread is in the attempt that this ticket began."""
        if entry is None or entry.state.status != "running":
            return False
        return self.may_have(entry) and entry.state.attempt == self.entry.state.attempt + 1

    def may_have(self, entry: Entry) -> bool:
        return (entry.id, entry.state.epoch) == (self.entry.id, self.entry.state.epoch)


class Dispatcher:
    def __init__(self, root: Root, agenda: Agenda, app: App, crew: Crew, tally: Tally) -> None:
        self._root, self._agenda, self._app, self._crew, self._tally = (
            root,
            agenda,
            app,
            crew,
            tally,
        )
        self.queue = Queue(root, agenda, self._handler_of)
        self.grace_s = GRACE_S
        self.wakes: SimpleQueue[None] = SimpleQueue()  # safe in a signal handler
        self.on_trouble: Callable[[Entry], object] = lambda _: None
        self.out: dict[Future[str], _Out] = {}
        self._current: dict[str, _Out] = {}  # by impulse; not those whose claim was broken
        self._ended: SimpleQueue[Future[str]] = SimpleQueue()
        self._checks: Heap[_Out, float] = Heap()
        self._spent: set[str] = set()  # a single beat gives each entry one attempt
        self._handlers: dict[str, Handler[..., Any] | None] = {}
        self._others: tuple[float, list[presence.Daemon]] = (-math.inf, [])

    def _handler_of(self, path: str) -> Handler[..., Any] | None:
        if path not in self._handlers:
            self._handlers[path] = self._app.find(path)
        return self._handlers[path]

    def is_anothers(self, path: str) -> bool:
        """Whether a live daemon has a better handler for it than this app has."""
        if (handler := self._handler_of(path)) and handler.path != FALLBACK:
            return False
        if time.monotonic() - self._others[0] > _PRESENCE_S:
            others = [each for each in presence.daemons(self._root) if each.worker != host.worker()]
            self._others = time.monotonic(), others
        return any(each.serves(path, exactly=handler is not None) for each in self._others[1])

    def is_out(self, impulse: str) -> bool:
        return impulse in self._current

    def changed(self, impulse: str) -> None:
        if (out := self._current.get(impulse)) and impulse not in self._agenda.problems:
            entry = self._agenda.entries.get(impulse)
            is_ousted = entry is None or not out.may_have(entry)
            if is_ousted:
                del self._current[impulse]
            is_ended = entry and entry.state.status in r.FINISHED
            if is_ousted or is_ended or (entry and entry.state.unwind > out.entry.state.unwind):
                out.give_up_at = min(out.give_up_at, time.monotonic() + self.grace_s)
                self._check_after(out, out.timeout_s and _LATE_S)
        self.queue.changed(impulse)

    def step(self) -> bool:
        """Do all that can be done now. False if that was nothing."""
        did = self._collect()
        for out in list(self._checks.take_up_to(time.monotonic())):
            self._check(out)
        while taken := self.queue.take(self._kinds_with_room()):
            self._start(*taken)
            did = self._collect() or True
        return did

    def next_in_s(self) -> float:
        """How long there is nothing to do, unless `wakes` says so."""
        due, check = self.queue.next_time(), self._checks.first()
        if self.queue.due_by is not None:
            due = self.queue.throttles.next_time()
        return min(
            math.inf if due is None else due - clock.now() + 0.001,
            check[0] - time.monotonic() if check else math.inf,
        )

    def _kinds_with_room(self) -> list[Kind]:
        kinds: list[Kind] = ["no worker"]
        kinds += ["sync"] if self._crew.has_room(is_async=False) else []
        return [*kinds, "async"] if self._crew.has_room(is_async=True) else kinds

    def _start(self, kind: Kind, entry: Entry) -> None:
        impulse, state, now = entry.impulse, entry.state, self.queue.now
        if impulse in self._current or impulse in self._spent:
            return
        if self.is_anothers(state.path):
            self.queue.rest(impulse)
        elif not starting.is_due(state, now):
            if (
                after := self._agenda.act(entry, partial(settling.wake, self._root))
            ) and after.awaits:
                self.queue.rest(impulse, _ERROR_REST_S)
        elif (handler := self._handler_of(state.path)) is None:
            self._tally.report.unresolved += 1
            if state.status != "unresolved":
                self._agenda.act(entry, partial(settling.flag_unresolved, self._root, entry))
            self.queue.rest(impulse)
        else:
            needs = self.queue.needs(entry)
            limit = needs.handler if needs else None
            ticket = tickets.Ticket(entry.name, entry.id, state.path, state.attempt, now, limit)
            if needs:
                self.queue.throttles.began(needs, clock.now())
            future = self._crew.submit(self._app, ticket, is_async=kind == "async")
            out = _Out(entry, future, needs, entry.timeout_s or handler.timeout)
            self.out[future] = self._current[impulse] = out
            self._tally.started[out] = entry.name
            self._check_after(out, out.timeout_s)
            future.add_done_callback(self._on_end)

    def _on_end(self, future: "Future[str]") -> None:
        self._ended.put(future)
        self.wakes.put(None)

    def _check_after(self, out: _Out, wait_s: float | None) -> None:
        at = min(out.give_up_at, math.inf if wait_s is None else time.monotonic() + wait_s)
        if at < math.inf:
            self._checks.put(out, at)

    def _check(self, out: _Out) -> None:
        """Replace a worker that is past its timeout, or past the grace after a cancel."""
        impulse = out.entry.impulse
        entry = self._agenda.read(impulse)
        if time.monotonic() >= out.give_up_at:
            out.give_up_at = math.inf
            if not out.has(entry) or self._has_not_begun_to_unwind(impulse):
                self._kill(out, None)
                return
        left_s = out.timeout_s
        if entry and out.has(entry) and out.timeout_s:
            left_s = min(out.timeout_s, entry.state.since + out.timeout_s - clock.now()) + _LATE_S
            if left_s <= 0:
                if not self._kill(out, cause := timed_out(entry.name, out.timeout_s)):
                    self._agenda.act(
                        entry, partial(settling.oust, self._root, entry.state.attempt, cause)
                    )
                    self._on_end(out.future)  # it is waited for no longer
                return
        self._check_after(out, left_s)

    def _has_not_begun_to_unwind(self, impulse: str) -> bool:
        def look(log: Log) -> bool:
            return bool(log.state.unwind) and log.record_at(log.state.unwind).op == log.state.op

        try:
            return bool(access.visit(self._root, impulse, look))
        except Error:
            return False

    def _kill(self, out: _Out, cause: Exception | None) -> bool:
        out.cause, killed = cause, self._crew.kill(out.future)
        for future in killed:
            if future in self.out:
                self.out[future].was_killed = True
        return bool(killed)

    def _collect(self) -> bool:
        did = not self._ended.empty()
        while not self._ended.empty():
            if out := self.out.pop(self._ended.get(), None):
                self._count(out)
        return did

    def _count(self, out: _Out) -> None:
        impulse, future, report = out.entry.impulse, out.future, self._tally.report
        self._checks.discard(out)
        if self._current.get(impulse) is out:
            del self._current[impulse]
        if out.needs:
            self.queue.throttles.ended(out.needs, clock.now())
        entry, outcome = self._agenda.read(impulse), tickets.SKIPPED
        error = future.exception() if future.done() and not future.cancelled() else None
        if not future.done():
            outcome = entry.state.status if entry else outcome
        elif error is None:
            outcome = outcome if future.cancelled() else future.result()
        elif entry and out.has(entry) and not isinstance(error, Error):  # its worker died under it
            entry = self._agenda.act(entry, self._settle_death(out, entry))
            outcome = entry.state.status if entry and not out.has(entry) else outcome
        elif not out.was_killed:
            report.problems.append(f"thread {out.entry.name!r}: {error}")
        if self.queue.due_by is not None and outcome != tickets.LIMITED:
            self._spent.add(impulse)
        if outcome not in (tickets.BLOCKED, tickets.LIMITED, tickets.SKIPPED):
            report.outcomes[outcome] = report.outcomes.get(outcome, 0) + 1
            if entry and outcome in ("failed", "stalled", "held"):
                self.on_trouble(entry)
            return
        self._tally.started.pop(out, None)
        if outcome == tickets.BLOCKED:
            report.blocked += 1
            self.queue.rest(impulse)
        elif outcome == tickets.SKIPPED and not out.was_killed:  # not at once, or it could spin
            self.queue.rest(impulse, _ERROR_REST_S if error else _SKIPPED_REST_S)

    def _settle_death(self, out: _Out, entry: Entry) -> Callable[[Log], None]:
        if out.was_killed and not out.cause:
            return partial(settling.pause, self._root, entry.state.attempt)
        return partial(settling.reap, self._root, cause=out.cause)
