"""Writing one record's blob files: the first at once, the rest on threads so that syncs overlap."""

from collections import deque
from typing import TYPE_CHECKING

from castore.storage.content import blobs
from castore.storage.content.chunking import Buffer
from castore.storage.log.manifest import Draft, Log
from castore.storage.root import Root
from castore.system import fs

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

_WRITERS = 4


class BlobQueue:
    def __init__(self, root: Root, log: Log) -> None:
        self._log, self._writer = log, blobs.BlobWriter(root, log)
        self._stored = 0
        self._seen: set[str] = set()
        self._pool: ThreadPoolExecutor | None = None
        self._writes: deque[Future[int]] = deque()

    def add(self, data: Buffer, frame: bytes | None = None) -> str:
        digest = blobs.digest_of(data)
        if not self._seen:
            self._writer.prepare()
            self._stored += self._writer.add(digest, data, frame)
        elif digest not in self._seen:
            self._submit(digest, data, frame)
        self._seen.add(digest)
        return digest

    def adopt(self, source: Log, digest: str) -> None:
        self._writer.prepare()
        self._stored += self._writer.adopt(source, digest)

    def _submit(self, digest: str, data: Buffer, frame: bytes | None) -> None:
        self._drain(2 * _WRITERS)
        try:
            from concurrent.futures import ThreadPoolExecutor

            self._pool = self._pool or ThreadPoolExecutor(_WRITERS, "castore-blob")
            self._writes.append(self._pool.submit(self._writer.add, digest, data, frame))
        except RuntimeError:  # no new threads while the interpreter exits, as in a last save
            self._stored += self._writer.add(digest, data, frame)

    def _drain(self, leave: int) -> None:
        while len(self._writes) > leave:
            self._stored += self._writes.popleft().result()

    def finish(self, error: BaseException | None) -> int:
        """Make the blobs durable, unless planning ended in `error`. Returns the bytes gained."""
        try:
            if error is None:
                self._drain(0)
                self._writer.sync()
        except OSError as failure:
            error = failure
            raise
        finally:
            if self._pool:
                self._pool.shutdown(cancel_futures=True)
            gone = isinstance(error, OSError) and error.errno in fs.GONE
            if gone and not isinstance(self._log, Draft):
                self._log.refresh()  # raises Moved if the folder was pruned or deleted
        return self._stored
