"""Blob files: zstd frames named by the BLAKE3 of their contents, shared through the pool."""

import threading
from contextlib import suppress

import zstandard
from blake3 import blake3

from castore.storage import layout
from castore.storage.cache import Cache
from castore.storage.content.chunking import Buffer
from castore.storage.log.manifest import Log, damaged
from castore.storage.root import Root
from castore.system import fs

BLOB_MAX_BYTES = 64 * 2**20


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()
_sound: Cache[tuple[str, int], int] = Cache(20_000)  # files seen to be whole, and their times then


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
    return f"{log.blobs}/{layout.blob(digest)}"


def read(log: Log, digest: str) -> bytes:
    return read_with_frame(log, digest)[0]


def read_with_frame(log: Log, digest: str) -> tuple[bytes, bytes]:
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


def vouch(folder: fs.Dir, path: str, digest: str) -> None:
    if found := folder.stat(path):
        _sound.put((digest, found.st_ino), found.st_mtime_ns)


def require_sound(log: Log, digest: str) -> None:
    """Read a blob before anything new rests on it, once for each process."""
    found = log.folder.stat(path := path_in(log, digest))
    if found is None or _sound.get((digest, found.st_ino)) != found.st_mtime_ns:
        read(log, digest)
        vouch(log.folder, path, digest)


def require_untouched(log: Log, digest: str, since: float) -> int:
    """Read a blob only if its file has been written to since then. Returns the file's size."""
    found = log.folder.stat(path_in(log, digest))
    if not found or found.st_mtime > since + 0.001 or _sound.get((digest, found.st_ino)):
        require_sound(log, digest)
    return found.st_size if found else 0


def make_folder(log: Log) -> None:
    """Make sure that a manifest's folder of blobs is there, durably."""
    if not log.blobs_anchored:
        log.folder.mkdir(log.blobs)
        if log.blobs == layout.ALL_BLOBS:  # where scripts and the first release look for it
            log.folder.symlink(layout.ALL_BLOBS, layout.blobs(log.generation))
        log.folder.sync()
        log.blobs_anchored = True


def set_aside(root: Root, log: Log, name: str) -> str:
    """Move a damaged blob to quarantine, and take it out of the pool."""
    path, pooled = f"{log.blobs}/{name}", f"{layout.POOL}/{name}"
    ours, theirs = log.folder.stat(path), root.dir.stat(pooled)
    if ours and theirs and ours.st_ino == theirs.st_ino:
        root.dir.unlink(pooled)
    return root.set_aside(log.impulse, path, log.folder)
