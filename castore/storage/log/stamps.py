"""Telling by one `stat` that a thread's manifest is as it was when it was read."""

from castore.storage import layout
from castore.storage.log.manifest import Log
from castore.storage.log.tip import Tip
from castore.storage.root import Root

Stamp = tuple[int, int, int, int]  # a generation, and its file's inode, size and time


def of(log: Log, tip: Tip) -> Stamp:
    found = log.file.stat()
    return log.generation, found.st_ino, tip.size, found.st_mtime_ns


def holds(root: Root, impulse: str, stamp: Stamp) -> bool:
    """A manifest only grows, and is sealed before another takes its place."""
    try:
        now = root.dir.fresh_stat(f"{layout.name_link(impulse)}/{layout.manifest(stamp[0])}")
    except OSError:
        return False
    return now is not None and (now.st_ino, now.st_size, now.st_mtime_ns) == stamp[1:]
