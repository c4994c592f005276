"""Writing one record's blob files: the first at once, the rest on threads so that syncs overlap."""

from collections import deque

from castore.storage.content import blobs
from castore.storage.content.chunking import Buffer
from castore.storage.content.scratch import Scratch
from castore.storage.log.manifest import Log
from castore.system import shelter

_WRITERS = 6


class BlobQueue:
    def __init__(self, log: Log, scratch: Scratch) -> None:
        self._log, self._scratch = log, scratch
        self._stored = 0
        self._seen: set[str] = set()
        self._writes: deque[shelter.Job[int]] = deque()

    def add(self, data: Buffer, frame: bytes | None = None) -> str:
        digest = blobs.digest_of(data)
        if not self._seen:
            self._scratch.open()
            self._stored += self._scratch.add(self._log, digest, data, frame)
        elif digest not in self._seen:
            self._drain(_WRITERS - 1)
            self._writes.append(shelter.start(self._scratch.add, self._log, digest, data, frame))
        self._seen.add(digest)
        return digest

    def _drain(self, leave: int) -> None:
        while len(self._writes) > leave:
            self._writes[0].wait()
            self._stored += self._writes.popleft().outcome()

    def finish(self, error: BaseException | None) -> int:
        """Wait for the writes, also if planning ended in `error`. Returns the bytes gained."""
        try:
            if error is None:
                self._drain(0)
        finally:
            for write in self._writes:
                write.wait()
        return self._stored
