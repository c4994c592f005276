"""One generation of one thread's manifest, open for reading and appending."""

import errno
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

from castore.errors import Damaged, NewerFormat
from castore.schema.folding import fold
from castore.schema.records import Header, Record, Seal, State, Summary, is_checkpoint
from castore.storage import layout
from castore.storage.cache import Cache
from castore.storage.log import lines
from castore.system import clock, fs
from castore.text import quoted

R = TypeVar("R", bound=Record)

_SUMMARY_EVERY_RECORDS = 100
_SUMMARY_EVERY_BYTES = 2**20
_SUMMARY_START = b'\n{"kind":"summary"'
_RECORD_CACHE_BYTES = 512 * 1024


class Moved(Exception):
    """This manifest is no longer the thread's. Look the thread up and plan again."""

    def __init__(self, seal: Seal | None = None) -> None:
        self.seal = seal


def damaged(name: str, what: str) -> Damaged:
    return Damaged(
        f"thread {name!r} is damaged: {what}",
        hint=f"`castore verify --repair {quoted(name)}` keeps every checkpoint that is whole",
    )


class Log:
    """A manifest and the state that its records add up to.

    Bytes below `end` never change and carry their own checksums, so they are read with no lock.
    The tail is only read or written inside `with log.shared` or `with log.exclusive`.
    """

    header: Header

    def __init__(self, folder: fs.Dir, file: fs.File, impulse: str, generation: int) -> None:
        self.folder = folder
        self.file = file
        self.impulse = impulse
        self.name = impulse
        self.generation = generation
        self.state = State()
        self.end = 0  # of the last whole record
        self.size = 0  # of the file: more than `end` after a tear
        self.sum = ""
        self.seal: Seal | None = None
        self.refusal: OSError | None = None  # why the file is open for reading only
        self.anchored = False  # whether this process knows the folder's name to be durable
        self.blobs_anchored = False
        self.memo: dict[str, Any] = {}  # indexes that upper layers derive from the records
        self._mutex = threading.RLock()
        self._depth = 0
        self._summary_at = 0
        self._summary_bytes = 0
        self._since_summary = 0
        self._records: Cache[int, Record] = Cache(_RECORD_CACHE_BYTES)

    @classmethod
    def attach(cls, folder: fs.Dir, entry: str, impulse: str, generation: int) -> "Log":
        """Open the file. Nothing is read until it is first locked."""
        try:
            return cls(folder, folder.open(entry, fs.SYNCED), impulse, generation)
        except OSError as error:
            if error.errno not in fs.DENIED:
                raise
            log = cls(folder, folder.open(entry), impulse, generation)
            log.refusal = error
            return log

    @property
    def shared(self) -> "_Lock":
        return _Lock(self, True)

    @property
    def exclusive(self) -> "_Lock":
        return _Lock(self, False)

    def refresh(self) -> State:
        """Take in what others have appended."""
        if not self.folder.network and self.end and self.file.fd >= 0 and not self.seal:
            found = self.file.stat()
            if found.st_size == self.end and found.st_nlink:
                return self.state
        with self.shared:
            return self.state

    def close(self) -> None:
        with self._mutex:
            self.file.close()

    def append(self, record: R) -> R:
        """Write a record durably, under the exclusive lock."""
        grown = self.end - self._summary_at
        due = self._since_summary >= _SUMMARY_EVERY_RECORDS or grown >= _SUMMARY_EVERY_BYTES
        if due and grown >= 8 * self._summary_bytes and not isinstance(record, Seal):
            # In a write of its own: a tear may only ever touch the last line.
            self._append(Summary(self.state, self._summary_at))
        return self._append(record)

    def _append(self, record: R) -> R:
        mark = lines.TEAR_MARK if self.size > self.end else b""
        self._stamp(record)
        record.at, record.prev = self.size + len(mark), self.sum
        data, checksum = lines.encode(record)
        try:
            self._write(mark + data)
            self.size = record.at + len(data)
            self._take(record, self.size, checksum)
        except BaseException:
            # The cache may hold bytes that the disk refused. Trust neither it nor this object.
            with suppress(OSError):
                self.file.drop_cache()
            self.file.unlock()
            self.file.close()
            raise
        return record

    def _write(self, data: bytes) -> None:
        self.file.commit(self.size, data)

    def _stamp(self, record: Record) -> None:
        record.op = record.op or self.state.op + is_checkpoint(record)
        record.time = record.time or clock.now()
        record.path = record.path or self.state.path

    def _take(self, record: Record, end: int, checksum: str) -> None:
        length = end - record.at
        self._since_summary += 1
        if record.values:
            self._records.put(record.at, record, length)
        elif isinstance(record, Summary):
            self._summary_at, self._summary_bytes, self._since_summary = record.at, length, 0
        elif isinstance(record, Seal):
            self.seal = record
        elif isinstance(record, Header) and not record.at:
            self.header, self.name = record, record.full_name
        self.state = fold(self.state, record, length)
        self.end, self.sum = end, checksum

    def _catch_up(self) -> None:
        found = self.file.stat()
        if not found.st_nlink:
            raise Moved
        if found.st_size != self.end or not self.end:
            if found.st_size < self.end:
                raise damaged(self.name, "its manifest has been cut short")
            try:
                self._read_tail(found.st_size)
                suspect = self.end < found.st_size
            except Damaged:
                if not self.folder.network:
                    raise
                suspect = True
            if suspect and self.folder.network:  # a client's cache can show good records as NULs
                self._read_tail(found.st_size)
        self.size = found.st_size
        if self.seal:
            raise Moved(self.seal)

    def _read_tail(self, size: int) -> None:
        if self.folder.network:
            self.file.drop_cache()
        if not self.end:
            self._read_header()
            self._skip_to_summary(size)
        for line in lines.scan(self.file.read, self.end, size):
            if fault := lines.chain_fault(line, self.sum):
                raise self.damage_at(line.at, fault)
            if line.record:
                self._take(line.record, line.end, line.sum)

    def _read_header(self) -> None:
        line = self._line_at(0)
        if not isinstance(line.record, Header) or line.record.at:
            raise self.damage_at(0, line.fault or "no first record")
        if line.record.format > layout.FORMAT:
            raise NewerFormat(
                f"thread {line.record.name!r} has format {line.record.format}; "
                f"this castore reads up to {layout.FORMAT}",
                hint="upgrade castore",
            )
        self._take(line.record, line.end, line.sum)

    def _skip_to_summary(self, size: int) -> None:
        """Start from the last whole summary, so that opening costs the same at any length."""
        stop, window = size, 32 * 1024
        while stop > self.end + 4096:
            start = max(self.end - 1, stop - window)
            block = self.file.read(start, stop - start + len(_SUMMARY_START))
            found = len(block)
            while (found := block.rfind(_SUMMARY_START, 0, found)) >= 0:
                line = self._line_at(start + found + 1)
                if isinstance(line.record, Summary) and line.record.at == line.at:
                    self.state = line.record.state
                    self._take(line.record, line.end, line.sum)
                    return
            stop, window = start, min(window * 2, 2**22)

    def _line_at(self, at: int) -> lines.Line:
        window = 4096
        while True:
            block = self.file.read(at, window)
            if (length := block.find(b"\n")) >= 0:
                return lines.parse(block[:length], at)
            if len(block) < window or window >= lines.RECORD_MAX_BYTES:
                return lines.Line(at, at + len(block), None)
            window *= 4

    def record_at(self, at: int) -> Record:
        if record := self._records.get(at):
            return record
        line = self._line_at(at)
        if line.record is None and self.folder.network:
            with self.shared:
                self.file.drop_cache()
                line = self._line_at(at)
        if line.record is None or line.record.at != at:
            raise self.damage_at(at, line.fault or "a lost record")
        self._records.put(at, line.record, line.end - at)
        return line.record

    def get(self, at: int, kind: type[R]) -> R:
        record = self.record_at(at)
        if not isinstance(record, kind):
            raise self.damage_at(at, f"an unexpected {record.kind!r} record")
        return record

    def records(self, start: int = 0, stop: int | None = None) -> Iterator[Record]:
        """The records between two offsets, oldest first, with their chain checked."""
        stop = self.end if stop is None else stop
        previous, reread_at = None, -1
        while start < stop:
            fault, where = "a lost record", start
            for line in lines.scan(self.file.read, start, stop):
                if found := lines.chain_fault(line, previous):
                    fault, where = found, line.at
                    break
                if line.record:
                    start = where = line.end
                    previous = line.sum
                    yield line.record
            if start < stop:
                if not self.folder.network or reread_at == start:
                    raise self.damage_at(where, fault)
                reread_at = start
                with self.shared:
                    self.file.drop_cache()

    def backwards(self) -> Iterator[Record]:
        """Every record, newest first, reading no further back than the caller goes."""
        with self._mutex:
            start, stop = self._summary_at, self.end
        while stop:
            segment = list(self.records(start, stop))
            yield from reversed(segment)
            first = segment[0]
            start, stop = (first.previous if isinstance(first, Summary) else 0), start
            if stop and start >= stop:
                raise self.damage_at(stop, "a summary that points forward")

    def line_number(self, at: int) -> int:
        starts = range(0, at, 2**20)
        return 1 + sum(self.file.read(s, min(2**20, at - s)).count(b"\n") for s in starts)

    def damage_at(self, at: int, fault: str) -> Damaged:
        line = self.line_number(min(at, self.file.stat().st_size))
        return damaged(self.name, f"{fault} at line {line} of its manifest")


class Draft(Log):
    """A manifest that nobody else can see yet. It is synced once, when it is complete."""

    def _write(self, data: bytes) -> None:
        self.file.write(self.size, data)

    def _stamp(self, record: Record) -> None:
        if not record.prev:  # else it is a copy, and keeps its stamps
            super()._stamp(record)


class _Lock:
    """The manifest's lock, across threads, processes and hosts. Entering it reads the tail."""

    __slots__ = ("_log", "_shared")

    def __init__(self, log: Log, shared: bool) -> None:
        self._log, self._shared = log, shared

    def __enter__(self) -> None:
        log = self._log
        if log.file.fd < 0:  # checked first, since a fork may have copied the mutex while held
            raise Moved
        if log.refusal and not self._shared:
            raise OSError(log.refusal.errno, log.refusal.strerror)
        log._mutex.acquire()
        log._depth += 1
        try:
            if log.file.fd < 0:
                raise Moved
            if log._depth == 1:
                log.file.lock(shared=self._shared)
                log._catch_up()
        except BaseException as error:
            self.__exit__()
            if isinstance(error, OSError) and error.errno == errno.ESTALE:
                raise Moved from error
            raise

    def __exit__(self, *_: object) -> None:
        log = self._log
        log._depth -= 1
        if not log._depth:
            log.file.unlock()
        log._mutex.release()
