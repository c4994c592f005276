"""Slots: the identity under which a call is recorded, and by which a replay finds it again.

The handler's own calls are numbered by name: `pay#2`. A key replaces the number: `pay[o-17]`.
Each item of a map has its own numbering: `fetch*1/7/parse#1`. The calls of other tasks and threads
go by their arguments, so that a change in one of them moves no other: `parse@1f0c…#1`.
"""

import functools
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any

from blake3 import blake3

from castore.runs.replay import identities, position, rota, twins
from castore.runs.replay.arguments import Digests
from castore.runs.replay.catching import Failures
from castore.runs.replay.run import Parked, Run
from castore.runs.replay.slots import scope_of
from castore.schema import records as r
from castore.text import storable

if TYPE_CHECKING:
    from castore.runs.replay.position import Caller


class Scope:
    """A handler's body, or one branch of a map."""

    def __init__(self, run: Run, prefix: str = "") -> None:
        self.run, self.prefix = run, prefix
        self.owner = position.caller()
        self.parked: list[Caller] = []  # the callers that have parked
        self.has_failed = False  # as a branch, though tasks that it began may still be there
        self.unconfirmed = False  # whether a fresh value was read, and nothing has started since
        self.failures = Failures(run)
        self.cancelled_at = 0  # the offset of the record at which Cancelled was last raised in it
        self.is_cleanup = False  # as a branch of a map that an `except` block has called
        self.failed_until = 0  # the end of an attempt whose failure it has since got past
        self._uncancelled: weakref.WeakSet[Caller] | None = None  # tasks yet to get theirs
        self._numbers: dict[tuple[str, str, int], int] = {}

    def enter(self) -> "Caller":
        """Let a call in, unless the attempt is on its way out. Returns the caller."""
        run, caller = self.run, position.caller()
        if run.fatal:
            raise run.fatal
        if run.is_interrupted():
            raise run.stop()
        if self.parked and (
            any(caller in (self.owner, each) for each in self.parked)
            or any(not isinstance(error, Exception) for error in run.handling())
        ):
            raise self._unwind(caller)  # a `finally` block: its steps wait for the next attempt
        if not isinstance(caller, threading.Thread):
            run.tasks.add(caller)
        return caller

    def stem(self, name: str, digests: Digests) -> str:
        """What the slots of another task's calls start with."""
        known = self.run.stems
        found = known.get((self.prefix, name, digests.spelled))
        found = found or known.get((self.prefix, name, digests.alike))
        digest = digests.spelled if self.run.may_be_old else digests.alike
        return found or f"{escaped(name)}@{digest[:12]}"

    def slot(
        self, caller: "Caller", stem: str, name: str = "", code: str = "", mark: str = "#"
    ) -> str:
        """Take the first slot that is free, and holds no record of another function."""
        run = self.run
        function, label = identities.split(code)
        series = stem + mark, function, "@" in stem and position.last_answer.get()
        with run.mutex:
            number, passed_over = self._numbers.get(series, 0), 0
            while True:
                number += 1
                is_bare = number == 1 and stem[-1] == "]"
                slot = self.prefix + stem if is_bare else f"{self.prefix}{stem}{mark}{number}"
                if slot in run.used or ("@" in stem and run.was_before_gate(slot)):
                    continue
                if slot not in run.recorded:
                    break
                if not self._is_anothers(slot, name, function):
                    if not (label and self._is_a_twins(slot, function, label)):
                        break
                    passed_over = passed_over or number
            self._numbers[series] = passed_over - 1 if passed_over else number
            if caller is not self.owner and isinstance(caller, threading.Thread):
                run.from_threads.add(slot)
            run.used.add(slot)
        position.last_call.set(slot)
        return slot

    def _is_anothers(self, slot: str, name: str, code: str) -> bool:
        record = self.run.recorded.get(slot)
        try:
            recorded = identities.split(record.code)[0] if record else ""
            return identities.is_anothers(recorded, code, name)
        except identities.Unclear as unclear:
            if any(identities.split(each.code)[0] == code for each in self.run.recorded.values()):
                return True
            raise self.run.diverged(
                f"recorded {slot!r}, which could be of {code.rpartition('#')[0]} or of {unclear}",
                slot,
                hint='give the new one of the two another name, with step(name="..."), '
                "or call it under castore.patched",
            ) from None

    def _is_a_twins(self, slot: str, function: str, label: str) -> bool:
        """Whether the record was made for another instance or closure, and that one is here."""
        run, record = self.run, self.run.recorded.get(slot)
        theirs = identities.split(record.code)[1] if record else ""
        if theirs in ("", label):
            return False
        if function not in run.neighbours:
            run.neighbours[function] = twins.labels_in_reach(function)
        return theirs in run.neighbours[function]

    def match(self, slot: str, kind: type[r.Call], digests: Digests) -> Any:
        """The record in that slot, if there is one, provided that it is of the same call."""
        record = self.run.recorded.get(slot)
        if record is None:
            return None
        same = not record.digest or {record.digest, record.alike} & {digests.spelled, digests.alike}
        if not isinstance(record, kind) or not same:
            was = f" ({record.args})" if isinstance(record, r.Step) else ""
            what = f"recorded {slot!r} with other arguments{was} than it has now ({digests.shown})"
            raise self.run.diverged(what, slot)
        return record

    @property
    def is_over(self) -> bool:
        return self.has_failed or self.run.has_failed

    def go_on(self, caller: "Caller") -> None:
        """Call this before a sync call is made. Whatever has failed so far is recorded first."""
        if self.failures.open:
            if not self.is_over:
                self.failures.judge(caller, caller is self.owner)
            self.failures.record()

    def park(self, caller: "Caller") -> Parked:
        self.parked.append(caller)
        return self._unwind(caller)

    def _unwind(self, caller: "Caller") -> Parked:
        if turnstile := self.run.turnstiles.get(position.running_loop()):
            turnstile.parking.until_still()
        elif caller is not self.owner:
            for turnstile in list(self.run.turnstiles.values()):
                rota.park_from_thread(turnstile)
        return Parked()

    def confirm(self, slot: str, name: str) -> None:
        """Record that something has started which may act on a fresh value."""
        self.run.commit(r.Intent(slot=slot, name=name))
        self.unconfirmed = False

    def has_been_cancelled(self, caller: "Caller") -> bool:
        """Whether the caller has had its Cancelled, and so is cleaning up."""
        if not self.cancelled_at or self._uncancelled is None:
            return bool(self.cancelled_at)
        if self.run.handling():
            self._uncancelled.discard(caller)
        return caller not in self._uncancelled

    @property
    def is_cleaning_up(self) -> bool:
        """Whether the call is made in an `except` or `finally` block that an error has led to."""
        return self.is_cleanup or bool(self.run.handling())

    def is_cancellable(self, caller: "Caller") -> bool:
        """Whether a cancel that unwinds would land in this call.

        A handler that has swallowed one and gone on gets the next.
        """
        if not self.has_been_cancelled(caller):
            return True
        return self.run.state.unwind > self.cancelled_at and not self.is_cleaning_up

    def is_open_to_cancel(self, caller: "Caller") -> bool:
        """For a step. One that undoes something for another failure is still wanted."""
        if not (self.cancelled_at or self.is_cleanup or sys.exception()):
            return True
        return self.is_cancellable(caller) and not self.is_cleaning_up

    def cancelled(self, caller: "Caller", at: int) -> None:
        """Cancelled is being raised in that caller. Each other task gets it at its next call."""
        run, loop = self.run, position.running_loop()
        if loop and (not self.cancelled_at or self.cancelled_at < run.state.unwind < at):
            self._uncancelled = weakref.WeakSet(sys.modules["asyncio"].all_tasks() - {self.owner})
        self.cancelled_at, run.unwound = max(self.cancelled_at, at), True
        if self._uncancelled is not None:
            self._uncancelled.discard(caller)
        if not isinstance(caller, threading.Thread) and (turnstile := run.turnstiles.get(loop)):
            run.unwinding_tasks.add(caller)
            caller.add_done_callback(turnstile.spare)

    def has_records_ahead(self) -> bool:
        """Whether an earlier attempt got past this point.

        Other items of a map do not count, nor what was recorded while the caller could not go on.
        """
        since = max(self.failed_until, position.parked_until.get())
        parts = self.prefix.split("/")[:-1]
        maps = [
            ("/".join(parts[: n + 1]) + "/", "/".join(parts[: n + 2]) + "/")
            for n in range(0, len(parts), 2)
        ]
        for record in self.run.unused():
            there = scope_of(record.slot)
            is_aside = any(there.startswith(fan) and not there.startswith(own) for fan, own in maps)
            if record.at > since and not is_aside:
                return True
        return False


@functools.lru_cache(maxsize=1024)
def escaped(text: str) -> str:
    """Short, and free of the characters that give a slot its structure."""
    if len(text) > 120:
        text = f"{text[:80]}…{blake3(text.encode(errors='surrogatepass')).hexdigest(12)}"
    return storable(text.translate({ord(c): f"%{ord(c):02X}" for c in "%/#@*[]\\"}))
