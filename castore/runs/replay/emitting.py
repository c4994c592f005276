"""`castore.emit`: chunks for whoever follows a run, written by a thread of their own."""

import itertools
import threading
from collections import Counter, deque
from itertools import takewhile
from typing import Any, NamedTuple

from castore.runs.replay import position
from castore.runs.replay.run import Run
from castore.schema import records as r
from castore.storage.content.packing import Encoded
from castore.system import shelter
from castore.values import encoding

_RECORD_MAX_CHUNKS = 1000
_BACKLOG_MAX_BYTES = 64 * 2**20


def emit(value: Any) -> None:
    """Add a value to the run's stream, with no wait for the disk. Outside a run, do nothing."""
    here = position.current.get()
    if here is None or here.scope.run.lease is None:
        return
    run, encoded = here.scope.run, encoding.encode(value, "the emitted value")
    encoded = Encoded(encoded.type, b"".join(encoded.segments()))  # its owner may change it next
    with run.mutex:
        run.emitter = run.emitter or Emitter(run)
    run.emitter.add(here, encoded)


class _Source(NamedTuple):
    attempt: int
    step: str | None
    after: str


class Emitter:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._backlog: deque[tuple[_Source, Encoded]] = deque()
        self._backlog_bytes = 0
        self._counts: Counter[str] = Counter()
        self._tries: dict[str, tuple[int, int]] = {}
        self._writing = threading.Lock()
        self._is_due = False
        self._next_offset = itertools.count(run.state.chunks + 1).__next__

    def add(self, here: position.Position, encoded: Encoded) -> None:
        run = self._run
        if run.fatal:
            raise run.fatal
        with run.mutex:
            if (source := self._source(here)) is None:
                return
            self._backlog.append((source, encoded))
            self._backlog_bytes += _size(encoded)
            was_due, self._is_due = self._is_due, True
        if self._backlog_bytes > _BACKLOG_MAX_BYTES:
            self.flush()
        elif not was_due:
            shelter.start(self._write)

    def _source(self, here: position.Position) -> _Source | None:
        """None for a chunk that an earlier attempt has emitted, or that comes too late."""
        run, slot = self._run, here.step
        if run.closed:
            return None
        if slot is None:
            self._counts[after := position.last_call.get("")] += 1
            is_new = self._counts[after] > run.emitted.counts[after]
            return _Source(run.attempt, None, after) if is_new else None
        if here.node:
            return _Source(run.attempt, slot, "")
        call = run.in_flight.get(slot)
        if call is None or call.record.tries != here.tries:  # it has timed out, and runs on
            return None
        tries, attempt = self._tries.get(slot, (0, run.emitted.tries.get(slot, 0)))
        if tries != here.tries:
            self._tries[slot] = here.tries, (attempt := max(attempt + 1, run.attempt))
        return _Source(attempt, slot, "")

    def flush(self) -> None:
        """Returns once all that has been emitted is durable."""
        if self._backlog or self._writing.locked():
            shelter.call(self._write)

    def _write(self) -> None:
        with self._writing:
            while True:
                with self._run.mutex:
                    self._is_due = bool(self._backlog)
                    if not self._backlog:
                        return
                    source = self._backlog[0][0]
                    alike = takewhile(lambda each: each[0] == source, self._backlog)  # noqa: B023
                    count = sum(1 for _ in zip(range(_RECORD_MAX_CHUNKS), alike, strict=False))
                    chunks = [self._backlog.popleft()[1] for _ in range(count)]
                    self._backlog_bytes -= sum(map(_size, chunks))
                values = {str(self._next_offset()): each for each in chunks}
                self._run.commit(r.Chunks(*source), values)


def _size(encoded: Encoded) -> int:
    return 100 + sum(map(len, encoded.segments()))
