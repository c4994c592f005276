"""One attempt's view of its run: what is recorded, and the fenced way to record more."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from castore.errors import Conflict, Diverged
from castore.schema import records as r
from castore.schema.records import Record, State, Value
from castore.storage import access
from castore.storage.content.packing import Encoded, Packer
from castore.storage.content.reading import Reader
from castore.storage.log.commit import commit
from castore.storage.log.manifest import Log, Moved
from castore.storage.root import Root
from castore.text import command, quoted
from castore.threads.claims import Lease
from castore.values import decoding

T = TypeVar("T")
R = TypeVar("R", bound=Record)

FRESH = "fresh:"

step_names: set[str] = set()  # of every step defined in this process
pausing = threading.Event()  # set when this process should hand its runs back


class Parked(BaseException):
    """Unwinds a handler that has to wait. `except Exception` does not catch it."""


class Run:
    """With no lease it is a rehearsal, which parks where it would first have to write."""

    def __init__(self, root: Root, log: Log, lease: Lease | None) -> None:
        self.root, self.lease = root, lease
        self._log = weakref.ref(log)  # only the store's budget keeps a manifest open
        self._generation = log.generation
        self.state = log.state  # as this attempt last saw it
        self.name, self.id = log.name, log.header.id
        self.attempt = log.state.attempt
        self.job = log.get(log.state.job, r.Stage)
        self.used: set[str] = set()
        self.waiting: list[r.Ask] = []
        self.paused = False
        self.closed = False
        self.fatal: BaseException | None = None
        self.blame: dict[int, tuple[BaseException, str, bool]] = {}  # error, slot, recorded
        self.in_flight: set[str] = set()
        self.turnstile: Any = None  # orders async replays; made by the first of them
        self.spent: dict[int, float] = {}
        self.mutex = threading.RLock()
        self._names_checked = False
        self._load(log)

    def _load(self, log: Log) -> None:
        self.recorded: dict[str, r.Step | r.Ask] = {}
        self.answers: dict[str, r.Answer] = {}
        self.last_in_scope: dict[str, int] = {}
        self._latest: dict[str, r.Step] = {}
        state = log.state
        for record in log.records(state.job if state.shape == "graph" else 0):
            if isinstance(record, r.Call):
                self._note(record)
            elif isinstance(record, r.Retried):
                for slot in record.forget:
                    self.recorded.pop(slot, None)
                    self.answers.pop(slot, None)
        self._before_gate = _task_calls_before_a_gate(self.recorded.values())
        self._by_call = {(each.name, each.digest): slot for slot, each in self.recorded.items()}

    def _note(self, record: r.Call) -> None:
        if isinstance(record, r.Answer):
            self.answers[record.slot] = record
            return
        if isinstance(record, r.Step | r.Ask):
            self.recorded[record.slot] = record
        if isinstance(record, r.Step) and not record.error:
            self._latest[record.name] = record
        self.last_in_scope[scope_of(record.slot)] = record.at

    def with_log(self, work: Callable[[Log], T]) -> T:
        def current(log: Log | None) -> T:
            if log is None or log.header.id != self.id:
                raise Conflict(
                    f"thread {self.name!r} was deleted while it ran", hint="stop this worker"
                )
            if log is not self._log():
                with self.mutex:
                    if log.generation > self._generation:
                        self._load(log)
                        self._generation = log.generation
                    elif log.generation < self._generation:
                        raise Moved
                    self._log = weakref.ref(log)
            try:
                return work(log)
            finally:
                self.state = log.state

        try:
            return access.using(self.root, self.name, current, self._log())
        except Exception as error:
            raise self.doom(error) from error.__cause__

    def doom(self, error: Exception) -> Exception:
        """Remember an error that must end the attempt, even if the handler swallows it."""
        self.fatal = self.fatal or error
        return error

    def diverged(self, what: str, slot: str) -> Exception:
        drop = command("retry", self.name, f"--step {quoted(slot)}")
        error = Diverged(
            f"thread {self.name!r} {what}",
            hint=f"run the code that recorded it, or discard that record with `{drop}`",
        )
        self.blame[id(error)] = (error, slot, False)
        return self.doom(error)

    def load(self, find: Callable[[], Record], key: str) -> Any:
        """A recorded value. `find` is asked again if retention moves the record meanwhile."""

        def read(log: Log) -> Any:
            reader = Reader(log, self.root.values)
            return decoding.load(reader, reader.locate(find(), key))

        return self.with_log(read)

    def go_live(self) -> None:
        """Call this before doing or recording anything new."""
        if self.closed:
            raise Conflict(
                f"a step of thread {self.name!r} was called after its attempt had ended",
                hint="wait for every task and thread before the handler returns",
            )
        self.check_names()
        if self.lease is None or pausing.is_set():
            self.paused = True
            raise Parked
        self.with_log(self._fence)  # an ousted worker must not even start the next step

    def check_names(self) -> None:
        """A renamed step must stop the run before its work is done again under the new name."""
        if not self._names_checked:
            self._names_checked = True
            for record in self.unused():
                defined = record.name in step_names or record.name.startswith(FRESH)
                if isinstance(record, r.Step) and not defined:
                    what = f"recorded the step {record.name!r}, which the code no longer has"
                    raise self.diverged(what, record.slot)

    def check_not_moved(self, name: str, digest: str, slot: str) -> None:
        """Likewise a recorded call that the code has moved into or out of a map or a task."""
        old = self._by_call.get((name, digest), slot)
        if (
            old != slot
            and _family(old) != _family(slot)
            and old not in self.used
            and _family(old) not in self.used
        ):
            raise self.diverged(f"recorded {old!r}, which the code now calls as {slot!r}", old)
        earlier = self._before_gate.get((scope_of(slot), name), []) if "@" in slot else []
        while earlier and earlier[-1] in self.used:
            earlier.pop()
        if earlier:
            raise self.diverged(
                f"recorded {name!r} with other arguments than a task has now", earlier[-1]
            )

    def unused(self) -> list[r.Step | r.Ask]:
        with self.mutex:
            return [record for slot, record in self.recorded.items() if slot not in self.used]

    def check_all_used(self) -> None:
        for record in self.unused():
            what = "step" if isinstance(record, r.Step) else "gate"
            raise self.diverged(
                f"recorded the {what} {record.slot!r}, which the code no longer reaches",
                record.slot,
            )

    def commit(
        self,
        record: R,
        encoded: Mapping[str, Encoded] | None = None,
        adjust: Callable[[R, State], R | None] | None = None,
    ) -> R | None:
        """Append a record if this attempt is still the current one, as `adjust` leaves it."""
        while self.spent:
            with suppress(KeyError):
                record.spent.update([self.spent.popitem()])

        def pack(packer: Packer) -> dict[str, Value]:
            before = self._latest.get(record.name) if isinstance(record, r.Step) else None
            return packer.pack_all(encoded or {}, before)

        def decide(log: Log) -> R | None:
            assert self.lease is not None
            self.lease.check(log)
            return adjust(record, log.state) if adjust else record

        written = self.with_log(lambda log: commit(self.root, log, decide, pack, at_once=True))
        if isinstance(written, r.Call):
            with self.mutex:
                self._note(written)
        return written

    def _fence(self, log: Log) -> None:
        assert self.lease is not None
        log.refresh()
        self.lease.check(log)


def scope_of(slot: str) -> str:
    """The branch of `castore.map` that a slot is in. Names and keys have their slashes escaped."""
    return slot[: slot.rfind("/") + 1]


def _family(slot: str) -> str:
    """The outermost map that a slot is in; else whether it is a task's or the handler's own."""
    return slot.partition("/")[0] if "/" in slot else "@" * ("@" in slot)


def _task_calls_before_a_gate(records: Iterable[r.Call]) -> dict[tuple[str, str], list[str]]:
    """Tasks' calls go by their arguments, so changed arguments look like a new call. But where
    the handler itself went on to a gate, every call that its tasks made before that is known."""
    found: dict[tuple[str, str], list[str]] = {}
    since_gate: dict[str, list[r.Call]] = {}
    for record in records:
        scope = scope_of(record.slot)
        if "@" in record.slot.removeprefix(scope):
            since_gate.setdefault(scope, []).append(record)
        elif isinstance(record, r.Ask):
            for call in since_gate.pop(scope, ()):
                found.setdefault((scope, call.name), []).append(call.slot)
    return found
