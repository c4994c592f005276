"""One beat: settle what needs no handler, start what is due in staging order, then tidy."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import suppress

from castore.errors import Busy, Error
from castore.heartbeat import ledger, tickets, tidying
from castore.heartbeat.agenda import Agenda, Entry, unmet
from castore.heartbeat.app import App, OnStall
from castore.heartbeat.ledger import BeatReport
from castore.runs.lifecycle import outcomes, resolutions, starting
from castore.schema import records as r
from castore.schema import status
from castore.storage import access
from castore.storage.log.commit import commit
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.storage.tree import counter
from castore.system import clock, host, shelter
from castore.text import storable
from castore.threads import claims
from castore.threads.claims import Lease
from castore.units import show_duration
from castore.views import diagnosis


class Heartbeat:
    """Beats for one store. With no app it only tidies."""

    def __init__(
        self,
        root: Root,
        app: App | None,
        executor: Executor | None = None,
        on_stall: OnStall | None = None,
        hooks: Executor | None = None,
    ) -> None:
        self.root, self.app = root, app
        self.agenda = Agenda(root)
        self.on_done: Callable[[Future[str]], object] = lambda _: None
        self.on_trouble: Callable[[Entry], object] = lambda _: None
        self._executor = executor or tickets.Inline()
        self._hooks = hooks or tickets.Inline()
        self._on_stall = on_stall or (app.on_stall if app else None)
        self._running: dict[str, Future[str]] = {}
        self._claims: dict[str, tuple[str, int]] = {}
        self._notices: dict[str, Future[None]] = {}
        self._report = BeatReport(0)
        self._began = 0.0

    def beat(self, *, waiting: bool) -> BeatReport:
        """Without `waiting`, attempts go on in the executor, and a later beat reports them."""
        started, now = time.perf_counter(), clock.now()
        self._began = now
        with self.root.explained():
            number, horizon = counter.next_beat(self.root)
            report = self._report = BeatReport(number)
            self._collect()
            scanned = self.agenda.scan()
            lanes = self.agenda.lanes()  # first, so that an entry in trouble keeps its place
            entries = [self._settle(entry, now) for entry in scanned]
            if self.app:
                self._dispatch([e for e in entries if e and e.seq <= horizon], lanes, now, waiting)
            moved = tidying.tidy(self.root, self.agenda)
            report.stalled, report.archived = moved["stalled"], moved["history"]
            self._give_notice()
            report.problems += map(str, self.agenda.problems.values())
            took_s = round(time.perf_counter() - started, 4)
            line = ledger.Line(
                report.number, now, took_s, host.worker(), ledger.counts_of(report), {}
            )
            with suppress(OSError):  # only counters
                ledger.append(self.root, line)
        return report

    def next_due(self) -> float | None:
        """The first time after the last beat's start at which an entry is due."""
        times = (entry.state.due for entry in self.agenda.entries.values())
        return min((due for due in times if due is not None and due > self._began), default=None)

    def _act(self, entry: Entry, action: Callable[[Log], object]) -> Entry | None:
        """Do something to one thread and read it again. Its trouble never stops the beat."""
        try:
            access.visit(self.root, entry.impulse, action)
        except Error as error:
            self.agenda.problems[entry.impulse] = error
            return None
        return self.agenda.read(entry.impulse, entry.places)

    def _settle(self, entry: Entry, now: float) -> Entry | None:
        settled: Entry | None = entry
        if entry.has_resolution:
            settled = self._act(entry, self._take_resolution)
        if settled and self.app and settled.state.status == "running":
            settled = self._act(entry, self._reap)
        if settled and self._has_failed_too_long(settled.state, now):
            settled = self._act(entry, lambda log: self._stall(log, now))
        return settled

    def _take_resolution(self, log: Log) -> None:
        self._report.resolved += resolutions.take(self.root, log)

    @shelter.sheltered
    def _reap(self, log: Log) -> None:
        if claims.is_claimed(log):
            return
        lease = Lease(self.root, log.name)
        try:
            with suppress(Busy):
                lease.take(log)
                outcomes.record_death(self.root, log)
        finally:
            lease.release()

    def _has_failed_too_long(self, state: r.State, now: float) -> bool:
        limit_s, since = self.root.config.stall_after, state.failing_since
        if state.status != "failed" or limit_s is None or since is None:
            return False
        return now - since > limit_s

    def _stall(self, log: Log, now: float) -> None:
        why = f"failing for over {show_duration(self.root.config.stall_after or 0)}"

        def decide(log: Log) -> r.Stall | None:
            if not self._has_failed_too_long(log.state, now):
                return None
            return status.mark(r.Stall(by=host.worker(), why=why), log.state, "fail too long")

        commit(self.root, log, decide)

    def _dispatch(
        self, entries: list[Entry], lanes: dict[str, deque[str]], now: float, waiting: bool
    ) -> None:
        todo = [e for e in entries if starting.is_due(e.state, now) and not self._is_ours(e)]
        todo = [entry for entry in todo if self._has_handler(entry)]
        while True:
            todo = [entry for entry in todo if not self._start(entry, lanes, now)]
            if not waiting or not self._running:
                break
            # Only what is held back needs a fresh look after each attempt.
            wait(self._running.values(), return_when=FIRST_COMPLETED if todo else "ALL_COMPLETED")
            self._collect()
        self._report.blocked += len(todo)

    def _is_ours(self, entry: Entry) -> bool:
        """Whether an attempt is under way here. One whose claim was broken no longer counts."""
        return self._claims.get(entry.impulse) == (entry.id, entry.state.epoch)

    def _has_handler(self, entry: Entry) -> bool:
        assert self.app is not None
        if self.app.find(entry.state.path):
            return True
        self._report.unresolved += 1

        def flag(log: Log) -> r.Unresolved | None:
            state, seen = log.state, entry.state
            if (state.status, state.op, state.time) != (seen.status, seen.op, seen.time):
                return None
            why = storable(f"no handler for {state.path!r}")
            return status.mark(r.Unresolved(by=host.worker(), why=why), state, "lack a handler")

        if status.allows(entry.state, "lack a handler"):
            self._act(entry, lambda log: commit(self.root, log, flag))
        return False

    def _start(self, entry: Entry, lanes: dict[str, deque[str]], now: float) -> bool:
        """Hand an entry to the executor, unless something that it waits for is unfinished."""
        if entry.lane is not None and self._head_of(lanes[entry.lane]) != entry.impulse:
            return False
        try:
            if unmet(self.root, entry):
                return False
        except Error as error:
            self.agenda.problems[entry.impulse] = error
            return False
        assert self.app is not None
        ticket = tickets.Ticket(entry.name, entry.id, entry.state.path, entry.state.attempt, now)
        future = self._executor.submit(tickets.attempt, self.root, self.app, ticket)
        future.add_done_callback(self.on_done)
        self._running[entry.impulse] = future
        self._claims[entry.impulse] = (entry.id, entry.state.epoch)
        self._report.started.append(entry.name)
        if future.done():
            self._reread(entry.impulse)
        return True

    def _head_of(self, lane: deque[str]) -> str | None:
        while (
            lane and (head := self.agenda.entries.get(lane[0])) and head.state.status in r.FINISHED
        ):
            lane.popleft()
        return lane[0] if lane else None

    def _reread(self, impulse: str) -> Entry | None:
        entry = self.agenda.entries.get(impulse)
        return entry and self.agenda.read(impulse, entry.places)

    def _collect(self) -> None:
        """Count the attempts that have ended."""
        report, void = self._report, set()
        for impulse, future in list(self._running.items()):
            if not future.done():
                continue
            del self._running[impulse], self._claims[impulse]
            entry = self._reread(impulse)
            error = None if future.cancelled() else future.exception()
            outcome = tickets.SKIPPED if error or future.cancelled() else future.result()
            if error and entry and entry.state.status == "running" and not isinstance(error, Error):
                entry = self._act(entry, self._reap)  # its worker died under it
                outcome = entry.state.status if entry else outcome
            elif error:
                report.problems.append(f"thread {entry.name if entry else impulse!r}: {error}")
            report.blocked += outcome == tickets.BLOCKED
            if outcome not in (tickets.BLOCKED, tickets.SKIPPED):
                report.outcomes[outcome] = report.outcomes.get(outcome, 0) + 1
                if entry and outcome in ("failed", "stalled", "held"):
                    self.on_trouble(entry)
            elif entry:
                void.add(entry.name)
        report.started = [name for name in report.started if name not in void]

    def _give_notice(self) -> None:
        """The hook runs before its record is written, so a crash repeats it and never skips it."""
        for entry in list(self.agenda.entries.values()) if self._on_stall else ():
            owed = entry.state.status == "stalled" and not entry.state.notified
            if owed and entry.name not in self._notices:
                self._notices[entry.name] = self._hooks.submit(self._notify, entry)
        for name, future in list(self._notices.items()):
            if future.done():
                del self._notices[name]
                if error := future.exception():
                    self._report.problems.append(f"on_stall failed for {name!r}: {error!r}")

    def _notify(self, entry: Entry) -> None:
        def is_owed(log: Log) -> bool:
            state = log.state
            same = (state.status, state.attempt) == ("stalled", entry.state.attempt)
            return same and not state.notified

        @shelter.sheltered
        def mark(log: Log) -> None:
            with log.exclusive:
                if is_owed(log):
                    log.append(r.Notified(by=host.worker()))

        about = access.visit(
            self.root, entry.impulse, lambda log: is_owed(log) and diagnosis.info(self.root, log)
        )
        if about and self._on_stall:
            self._on_stall(about)
            access.visit(self.root, entry.impulse, mark)
