"""Slots: the identity under which a call is recorded, and by which a replay finds it again.

The handler's own calls are numbered by name: `pay#2`. A key replaces the number: `pay[o-17]`.
Each item of a map has its own numbering: `fetch*1/7/parse#1`. Other tasks and threads run in no
fixed order, so their calls go by their arguments: `parse@1f0c…#1`.
"""

import functools
import os
import sys
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from blake3 import blake3

from castore.errors import Diverged, Fatal, UsageError
from castore.runs.replay.run import Parked, Run
from castore.schema import records as r
from castore.text import storable

_active: set[Run] = set()
os.register_at_fork(after_in_child=_active.clear)


class Moment(NamedTuple):
    """Who made a call, and in which wave of tasks."""

    caller: Any
    wave: int


class Caught(NamedTuple):
    """A step's failure, to be recorded if the handler turns out to go on past it."""

    moment: Moment
    record: Callable[[], None]


class Scope:
    """A handler's body, or one branch of a map."""

    def __init__(self, run: Run, prefix: str = "") -> None:
        self.run, self.prefix = run, prefix
        self.owner = _caller()
        self.parked: list[Any] = []  # the callers that have parked
        self.unconfirmed = False  # whether a fresh value was read, and nothing has started since
        self.caught: list[Caught] = []
        self._counts: Counter[str] = Counter()
        self._last_call: dict[str, Moment] = {}
        self._born: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._wave = 0

    def enter(
        self, name: str, digest: Callable[[], str], key: str | None = None, mark: str = "#"
    ) -> tuple[str, Moment]:
        """Give a call its slot. Failures that its caller has gone past are recorded first."""
        if self.run.fatal:
            raise self.run.fatal
        with self.run.mutex:
            moment = self._now()
            if self.parked and any(moment.caller in (self.owner, caller) for caller in self.parked):
                raise Parked  # a `finally` block: its steps wait for the run to come back
            stem = _escaped(name) + ("" if key is None else f"[{_escaped(key)}]")
            if key is None and moment.caller is not self.owner:
                stem += f"@{digest()[:12]}"
            if key is not None or moment.caller is not self.owner:
                self._require_order(stem + mark, moment, name)
            self._counts[stem + mark] += 1
            number = self._counts[stem + mark]
            slot = (
                self.prefix + stem + ("" if key is not None and number == 1 else f"{mark}{number}")
            )
            self.run.used.add(slot)
            if not self.caught:
                return slot, moment
            passed = [each for each in self.caught if self._follows(moment, each.moment)]
            self.caught = [each for each in self.caught if each not in passed]
        for each in passed:
            each.record()
        return slot, moment

    def _now(self) -> Moment:
        caller = _caller()
        if caller is not self.owner and caller not in self._born:
            self._wave += 1
            threaded = isinstance(caller, threading.Thread)
            for task in [caller] if threaded else sys.modules["asyncio"].all_tasks():
                self._born.setdefault(task, 0 if threaded else self._wave)
        return Moment(caller, self._wave)

    def _follows(self, later: Moment, earlier: Moment) -> bool:
        """Whether one call comes after another on every run."""
        if later.caller is earlier.caller or later.caller is self.owner:
            return True
        over = earlier.caller is self.owner or getattr(earlier.caller, "done", bool)()
        return over and self._born.get(later.caller, 0) > earlier.wave

    def _require_order(self, stem: str, moment: Moment, name: str) -> None:
        earlier = self._last_call.get(stem)
        if earlier and not self._follows(moment, earlier):
            raise self.run.doom(
                Diverged(
                    f"thread {self.run.name!r} calls {name!r} alike from two tasks or threads, "
                    "so a resume could not tell whose result is whose",
                    hint="pass an argument that tells them apart, use castore.map, or make the "
                    "step async in place of calling it through to_thread",
                )
            )
        self._last_call[stem] = moment

    def match(self, slot: str, kind: type[r.Call], digest: str, shown: str) -> Any:
        """The record in that slot, if there is one, provided that it is of the same call."""
        record = self.run.recorded.get(slot)
        if record and (not isinstance(record, kind) or record.digest not in ("", digest)):
            was = f" ({record.args})" if isinstance(record, r.Step) else ""
            what = f"recorded {slot!r} with other arguments{was} than it has now ({shown})"
            raise self.run.diverged(what, slot)
        return record

    def park(self, caller: Any) -> Parked:
        self.parked.append(caller)
        return Parked()

    def confirm(self, slot: str, name: str) -> None:
        """Record that something has started which may act on a fresh value."""
        if self.unconfirmed:
            self.run.commit(r.Intent(slot=slot, name=name))
            self.unconfirmed = False

    def record_caught(self) -> None:
        while self.caught:
            self.caught.pop(0).record()


@functools.lru_cache(maxsize=1024)
def _escaped(text: str) -> str:
    """Short, and free of the characters that give a slot its structure."""
    if len(text) > 120:
        text = f"{text[:80]}…{blake3(text.encode(errors='surrogatepass')).hexdigest(12)}"
    return storable(text.translate({ord(c): f"%{ord(c):02X}" for c in "%/#@*[]\\"}))


def _caller() -> Any:
    asyncio = sys.modules.get("asyncio")
    if asyncio and asyncio._get_running_loop() and (task := asyncio.current_task()):
        return task
    return threading.current_thread()


class Position(NamedTuple):
    scope: Scope
    step: str | None = None  # the slot of the step that is executing
    node: Callable[[], str] | None = None  # inside a graph: tells which of its tasks is calling


position: ContextVar[Position | None] = ContextVar("castore_position", default=None)


@contextmanager
def at(
    scope: Scope, step: str | None = None, node: Callable[[], str] | None = None
) -> Iterator[None]:
    token = position.set(Position(scope, step, node))
    try:
        yield
    finally:
        position.reset(token)


@contextmanager
def running(run: Run) -> Iterator[Scope]:
    _active.add(run)
    try:
        with at(scope := Scope(run)):
            yield scope
    finally:
        _active.discard(run)


def recording_scope(name: str, once: bool = False) -> Scope | None:
    """Where a call is to be recorded; None if it is a plain call."""
    here = position.get()
    if here and here.node and once:
        raise Fatal(
            f"the `once` step {name!r} was called in a graph's node, which a retry runs again",
            hint="call it from a handler, or guard the effect with castore.idempotency_key()",
        )
    if here and here.step is not None:
        return None
    if here and (here.scope.run in _active or here.scope.run.closed):
        return here.scope
    if here or _active:
        warnings.warn(
            f"{name!r} was called outside the run that is active in this process, so it is not "
            "recorded; use castore.map in place of a bare thread or process pool",
            RuntimeWarning,
            stacklevel=3,
        )
    return None


def _here(what: str) -> Position:
    here = position.get()
    if here is None:
        raise UsageError(f"{what} was called outside a run", hint="call it through store.run")
    return here


def handler_scope(what: str) -> Scope:
    here = _here(what)
    if here.step is not None:
        raise here.scope.run.doom(
            Diverged(
                f"{what} was called inside step {here.step!r}, which can't park half way",
                hint="call it from the handler, between steps",
            )
        )
    return here.scope


def idempotency_key() -> str:
    """A key for the current step that is the same in every attempt, and for no other step."""
    here = _here("idempotency_key()")
    where = (here.step or here.scope.prefix) + (here.node() if here.node else "")
    return blake3(f"{here.scope.run.id}\n{where}".encode()).hexdigest(16)


@dataclass(frozen=True)
class RunInfo:
    """The run that the calling code is part of. `step` is None between steps."""

    thread: str
    path: str
    attempt: int
    step: str | None


def current_run() -> RunInfo:
    """Which run this is. A fallback handler learns here what path it stands in for."""
    here = _here("current_run()")
    run = here.scope.run
    return RunInfo(run.name, run.job.path, run.attempt, here.step)
