"""Blob files: zstd frames named by the BLAKE3 of their contents, shared through the pool."""

import errno
import stat
import threading
from contextlib import suppress

import zstandard
from blake3 import blake3

from castore.errors import Damaged
from castore.storage import layout
from castore.storage.cache import Cache
from castore.storage.content.chunking import Buffer
from castore.storage.log.manifest import Log, damaged
from castore.storage.root import Root
from castore.system import fs

BLOB_MAX_BYTES = 64 * 2**20

_POOL_MIN_BYTES = 16 * 1024
_NO_LINK = (errno.EMLINK, errno.EXDEV, errno.EPERM, errno.EACCES, errno.ENOTSUP)


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()
_sound: Cache[tuple[str, int, int, int], bool] = Cache(20_000)  # files that were seen to be whole


def digest_of(data: Buffer) -> str:
    return blake3(data).hexdigest()


def compress(data: Buffer) -> bytes:
    return _codecs.compressor.compress(data)


def decompress(frame: bytes) -> bytes | None:
    """A frame's contents; None if it is broken, or claims more than any blob holds."""
    with suppress(zstandard.ZstdError):
        if 0 <= zstandard.frame_content_size(frame) <= BLOB_MAX_BYTES:
            return _codecs.decompressor.decompress(frame, allow_extra_data=False)
    return None


def read_frame(folder: fs.Dir, path: str) -> bytes:
    return folder.read(path, 2 * BLOB_MAX_BYTES)


def contents(frame: bytes, digest: str) -> bytes | None:
    data = decompress(frame)
    return data if data is not None and digest_of(data) == digest else None


def path_in(log: Log, digest: str) -> str:
    return f"{layout.blobs(log.generation)}/{layout.blob(digest)}"


def read(log: Log, digest: str) -> bytes:
    return _read(log, digest)[0]


def _read(log: Log, digest: str) -> tuple[bytes, bytes]:
    path = path_in(log, digest)
    try:
        frame = read_frame(log.folder, path)
    except (FileNotFoundError, IsADirectoryError):
        log.refresh()  # raises Moved if the thread was pruned or deleted meanwhile
        if not (log.folder.probe(path) and log.folder.is_file(path)):
            raise damaged(log.name, f"blob {path} is missing") from None
        frame = read_frame(log.folder, path)
    data = contents(frame, digest)
    if data is None:
        raise damaged(log.name, f"blob {path} does not match its name")
    return data, frame


def _identity(log: Log, digest: str) -> tuple[str, int, int, int] | None:
    found = log.folder.stat(path_in(log, digest))
    if found is None or not stat.S_ISREG(found.st_mode):
        return None
    return digest, found.st_dev, found.st_ino, found.st_mtime_ns


def _vouch(log: Log, digest: str) -> None:
    if identity := _identity(log, digest):
        _sound.put(identity, True)


def require_sound(log: Log, digest: str) -> None:
    """Read a blob before anything new rests on it, once for each process."""
    identity = _identity(log, digest)
    if identity is None or not _sound.get(identity):
        read(log, digest)
        _vouch(log, digest)


def set_aside(root: Root, log: Log, name: str) -> str:
    """Move a damaged blob to quarantine, and take it out of the pool."""
    path, pooled = f"{layout.blobs(log.generation)}/{name}", f"{layout.POOL}/{name}"
    ours, theirs = log.folder.stat(path), root.dir.stat(pooled)
    if ours and theirs and ours.st_ino == theirs.st_ino:
        root.dir.unlink(pooled)
    return root.set_aside(log.impulse, path, log.folder)


class BlobWriter:
    """Adds blobs to one generation of a thread. They are durable after `sync`."""

    def __init__(self, root: Root, log: Log) -> None:
        self._root, self._log = root, log
        self._used = False

    def prepare(self) -> None:
        """Call this before `add` or `adopt`, and from one thread."""
        self._used = True
        if not self._log.blobs_anchored:
            self._log.folder.mkdir(layout.blobs(self._log.generation))
            self._log.folder.sync()
            self._log.blobs_anchored = True

    def add(self, digest: str, data: Buffer, frame: bytes | None = None) -> int:
        """Store a blob unless the thread has it. Returns the bytes that the thread gained."""
        folder, path = self._log.folder, path_in(self._log, digest)
        if folder.is_file(path):
            try:
                require_sound(self._log, digest)
                return 0
            except Damaged:  # writing it again also mends the checkpoints that had it
                set_aside(self._root, self._log, layout.blob(digest))
        pooled = f"{layout.POOL}/{layout.blob(digest)}"
        large = len(data) >= _POOL_MIN_BYTES
        if large and (size := self._link_pooled(pooled, path, digest)):
            return size
        frame = frame or compress(data)
        self._publish(path, frame)
        _vouch(self._log, digest)
        if large:
            with suppress(OSError):  # sharing is best effort
                folder.link(path, self._root.dir, pooled)
        return len(frame)

    def _link_pooled(self, pooled: str, path: str, digest: str) -> int:
        with suppress(OSError):
            frame = read_frame(self._root.dir, pooled)
            whole = contents(frame, digest) is not None
            if whole and self._root.dir.link(pooled, self._log.folder, path):
                return len(frame)
        return 0

    def _publish(self, path: str, frame: bytes) -> None:
        """By link, not rename: renaming over a blob breaks its readers on other NFS clients."""
        store, folder = self._root.dir, self._log.folder
        temp = layout.temp(self._log.impulse, "blob")
        try:
            if not store.is_dir(layout.TEMP):
                self._root.restore_folders()
            store.write_new(temp, frame)
            while not store.link(temp, folder, path) and not folder.is_file(path):
                folder.remove(path)  # a reader's probe for the missing blob
        finally:
            with suppress(OSError):
                store.unlink(temp)

    def adopt(self, source: Log, digest: str) -> int:
        """Take a blob from another thread or generation, by link where that works."""
        theirs, path = path_in(source, digest), path_in(self._log, digest)
        require_sound(source, digest)
        try:
            if not source.folder.link(theirs, self._log.folder, path):
                return 0
        except OSError as error:
            if error.errno not in (*_NO_LINK, errno.ENOENT):
                raise
            return self.add(digest, *_read(source, digest))
        found = self._log.folder.stat(path)
        return found.st_size if found else 0

    def fetch(self, source: Log, digest: str) -> int:
        """Copy a blob from another store, unless this one has it. Returns the bytes copied."""
        path, pooled = path_in(self._log, digest), f"{layout.POOL}/{layout.blob(digest)}"
        if self._log.folder.is_file(path) or self._link_pooled(pooled, path, digest):
            return 0
        return self.add(digest, *_read(source, digest))

    def sync(self) -> None:
        """Also when every blob was there: a writer that was killed may have left it unsynced."""
        if self._used:
            self._log.folder.sync(layout.blobs(self._log.generation))
            self._used = False
