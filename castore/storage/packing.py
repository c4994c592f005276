"""From a value's bytes to a recipe: a reference, a delta, an inline blob or chunks."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import msgspec
from blake3 import blake3
from msgspec.structs import replace

from castore.errors import Damaged
from castore.storage import blobs, delta
from castore.storage.chunking import CHUNK_MIN_BYTES, Buffer, chunks
from castore.storage.manifest import Draft, Log
from castore.storage.reading import SPLICED_MAX_BYTES, Reader, Stored
from castore.storage.records import Record, Value
from castore.storage.root import Root
from castore.system import fs

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

STREAM_MIN_BYTES = 4 * 2**20

_TINY_BYTES = 40  # repeating this costs no more than referring to it
_RAW_BYTES = 160  # compressing this gains nothing
_READABLE_BYTES = 1024
_DELTA_MIN_BYTES = 256
_INLINE_BYTES_PER_RECORD = 4 * 2**20
_LISTED_BLOBS_MAX = 16
_WRITERS = 4
# Every 32nd delta is taken against the value 32 back, and every 1,024th against the one 1,024
# back. So a chain is under 100 deep, and a byte is stored at most once for each level.
_SKIPS = (1024, 32)
_DELTAS_MAX = 32 * 1024


class Plain(NamedTuple):
    """A value's type and bytes. A large one is a function that gives its bytes in segments."""

    type: str
    data: bytes | Callable[[], Iterable[Buffer]]

    def segments(self) -> Iterable[Buffer]:
        return [self.data] if isinstance(self.data, bytes) else self.data()


class Packer:
    """Plans the values of one record. Their blobs are durable once the `with` block ends."""

    def __init__(self, root: Root, log: Log) -> None:
        self.reader = Reader(log, root.values)
        self.stored = 0
        self._root, self._log = root, log
        self._inline_left = _INLINE_BYTES_PER_RECORD
        self._blobs = blobs.BlobWriter(root, log)
        self._seen: set[str] = set()
        self._pool: ThreadPoolExecutor | None = None
        self._writes: deque[Future[int]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None:
                self._drain(0)
                self._blobs.sync()
        except OSError as failure:
            error = failure
            raise
        finally:
            if self._pool:
                self._pool.shutdown(cancel_futures=True)
            gone = isinstance(error, OSError) and error.errno in fs.GONE
            if gone and not isinstance(self._log, Draft):
                self._log.refresh()  # raises Moved if the folder was pruned or deleted

    def pack_all(self, plains: Mapping[str, Plain], before: Record | None) -> dict[str, Value]:
        """Recipes for a record's values, each against the same key of an earlier record."""
        return {key: self.pack(key, plain, self.base(before, key)) for key, plain in plains.items()}

    def base(self, record: Record | None, key: str) -> Stored | None:
        try:
            return self.reader.locate(record, key) if record and key in record.values else None
        except Damaged:
            return None

    def pack(
        self, key: str, plain: Plain, base: Stored | None = None, hints: Sequence[Stored] = ()
    ) -> Value:
        """A recipe for `plain`. `base` is its last version; `hints` may hold some of its bytes."""
        data = plain.data
        if not isinstance(data, bytes) or len(data) > SPLICED_MAX_BYTES:
            value = self._chunked(Value(plain.type), plain.segments())
            same = base and (base.value.hash, base.value.type) == (value.hash, value.type)
            return reference(key, base) if base and same else value
        if len(data) <= _TINY_BYTES and self._root.config.inline_max:
            return self._with_own(Value(plain.type), data)
        known = [base, *hints] if base else hints
        digest = blobs.digest_of(data) if len(data) > _RAW_BYTES else None
        for other in known:
            alike = other.size == len(data) and other.value.type == plain.type
            if alike and self._holds(other, data, digest):
                return reference(key, other)
        value = self._delta(plain.type, data, base, hints) or self._with_own(
            Value(plain.type), data
        )
        if value.splice or not (value.json or value.raw is not None):
            value.size, value.hash = len(data), digest or blobs.digest_of(data)
            self._root.values.put(value.hash, data, len(data) + 200)
            if base and base.value.hash and base.value.hash != value.hash and value.splice:
                self._root.values.drop(base.value.hash)
        return value

    def _holds(self, other: Stored, data: bytes, digest: str | None) -> bool:
        if other.value.hash:
            return other.value.hash == (digest or blobs.digest_of(data))
        return self.reader.read(other) == data

    def _delta(
        self, type: str, data: bytes, base: Stored | None, hints: Sequence[Stored]
    ) -> Value | None:
        if len(data) < _DELTA_MIN_BYTES:
            return None
        count = base.value.delta + 1 if base else 1
        try:
            base = self._anchor(base, count) if base and count < _DELTAS_MAX else None
            sources = [
                source
                for source in (base, *(hint for hint in hints if not hint.value.splice))
                if source and _DELTA_MIN_BYTES // 2 <= source.size <= SPLICED_MAX_BYTES
            ]
            pieces = delta.diff(data, [self.reader.read(source) for source in sources])
        except Damaged:
            return None  # the new value is at hand, and need not depend on damaged bytes
        own = b"".join(data[start : start + size] for source, start, size in pieces if not source)
        if len(own) + 16 * len(pieces) + 100 > len(data) * 3 // 4 or len(own) > STREAM_MIN_BYTES:
            return None
        used = sorted({source for source, _, _ in pieces if source})
        value = Value(type, sources=[sources[number - 1][:2] for number in used], splice=[])
        value.delta = count if sources[used[0] - 1] is base else 1
        own_at = 0
        for source, start, size in pieces:
            assert value.splice is not None
            value.splice.append(
                (used.index(source) + 1, start, size) if source else (0, own_at, size)
            )
            own_at += 0 if source else size
        return self._with_own(value, own)

    def _anchor(self, base: Stored, count: int) -> Stored:
        skip = next((skip for skip in _SKIPS if count % skip == 0), 1)
        while base.value.delta > count - skip:
            base = self.reader.source(base, 1)
        return base

    def _with_own(self, value: Value, data: bytes) -> Value:
        """Give a recipe its own bytes: in the line if they are small, else in blob files."""
        if len(data) > CHUNK_MIN_BYTES:
            return self._listing(value, [self._add(chunk) for chunk in chunks([data])])
        room = min(self._root.config.inline_max, max(self._inline_left, _RAW_BYTES))
        readable = value.type == "json" and value.splice is None
        if readable and 0 < len(data) <= min(room, _READABLE_BYTES):
            value.json = msgspec.Raw(data)
        elif len(data) <= min(room, _RAW_BYTES):
            value.raw = data
        elif len(frame := blobs.compress(data)) <= room:
            value.zstd = data = frame
        else:
            return self._listing(value, [self._add(data, frame)])
        self._inline_left -= len(data)
        return value

    def _chunked(self, value: Value, segments: Iterable[Buffer]) -> Value:
        whole, digests = blake3(), []
        for chunk in chunks(segments):
            digests.append(self._add(chunk))
            whole.update(chunk)
            value.size += len(chunk)
        value.hash = whole.hexdigest()
        return self._listing(value, digests)

    def _listing(self, value: Value, digests: list[str]) -> Value:
        if len(digests) <= _LISTED_BLOBS_MAX:
            value.blobs = digests
        else:
            value.index = self._add(msgspec.json.encode(digests))
        return value

    def _add(self, data: bytes, frame: bytes | None = None) -> str:
        """Store a blob: the first right here, the rest on a few threads so that syncs overlap."""
        digest = blobs.digest_of(data)
        if not self._seen:
            self._blobs.prepare()
            self.stored += self._blobs.add(digest, data, frame)
        elif digest not in self._seen:
            self._submit(digest, data, frame)
        self._seen.add(digest)
        return digest

    def _submit(self, digest: str, data: bytes, frame: bytes | None) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self._drain(2 * _WRITERS)
        try:
            self._pool = self._pool or ThreadPoolExecutor(_WRITERS, "castore-blob")
            self._writes.append(self._pool.submit(self._blobs.add, digest, data, frame))
        except RuntimeError:  # no new threads while the interpreter exits, as in a last save
            self.stored += self._blobs.add(digest, data, frame)

    def _drain(self, leave: int) -> None:
        while len(self._writes) > leave:
            self.stored += self._writes.popleft().result()

    def copy(self, key: str, source: Reader, stored: Stored, base: Stored | None) -> Value:
        """A recipe for a value of another manifest, holding no byte but the value's own."""
        value = stored.value
        if value.splice is not None:
            return self.pack(key, Plain(value.type, source.read(stored)), base)
        for digest in (*source.digests(stored), *([value.index] if value.index else [])):
            self._blobs.prepare()
            self.stored += self._blobs.adopt(source.log, digest)
        return replace(value)


def reference(key: str, stored: Stored) -> Value:
    """A recipe that says: the same as that earlier value."""
    value = stored.value
    if stored.size <= _TINY_BYTES and not value.hash:
        return value
    return Value(same=stored.at, key=None if stored.key == key else stored.key)
