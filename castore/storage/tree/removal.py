"""Deleting threads, and clearing what deletions, generations and crashes leave behind."""

from collections.abc import Callable
from contextlib import suppress
from os import stat_result

from castore.errors import Damaged
from castore.schema.records import Seal
from castore.storage import layout
from castore.storage.layout import Place
from castore.storage.log import lines
from castore.storage.log.manifest import Log, Moved
from castore.storage.root import Root
from castore.storage.tree import names, placement, survey
from castore.storage.tree.counter import counter
from castore.system import clock, fs

_TEMP_LIFE_S = 3600


def delete(root: Root, impulse: str, allowed: Callable[[Log], bool] | None = None) -> bool:
    """Remove a thread and every byte that only it used. `allowed` has the last word, under lock."""
    with root.tidy_lock(), root.name_lock(impulse):
        root.logs.drop(impulse)
        try:
            found = names.resolve(root, impulse)
        except Damaged:
            if allowed:
                raise
            _delete_damaged(root, impulse)
            clear_leftovers(root, impulse, deleted=True)
            return True
        if found:
            place, log = found
            with log.exclusive:
                if allowed and not allowed(log):
                    return False
                _seal_and_discard(root, place, log)
            log.close()
            for twin in place._replace(beat=log.header.beat).alternatives():
                if root.dir.probe(twin.path) and root.dir.is_dir(twin.path):
                    names.discard(root, twin)
            placement.remove_links(root, placement.links_of(log))
        clear_leftovers(root, impulse, deleted=True)
        return found is not None


def _seal_and_discard(root: Root, place: Place, log: Log) -> None:
    try:
        with counter(root) as count:
            count.set(count.beat, max(count.seq, log.header.seq))
        mark_unfinished(root, log.impulse)
        log.append(Seal())
    except OSError as error:
        if error.errno not in fs.FULL:
            raise
        # No room for a seal. Writers also stop at a manifest that has no name left.
        with log.folder.open(layout.manifest(log.generation), fs.UPDATE) as file:
            if log.file.fd < 0:
                file.lock()
            names.discard(root, place)
            log.folder.unlink(layout.manifest(log.generation))
    else:
        names.discard(root, place)


def _delete_damaged(root: Root, impulse: str) -> None:
    link = layout.name_link(impulse)
    claimed = layout.place_of(root.dir.readlink(link) or "", impulse)
    for place in claimed.alternatives() if claimed else ():
        if root.dir.is_dir(place.path):
            folder = root.dir.enter(place.path)
            for generation in layout.generations(folder.names()):
                log = Log.attach(folder, layout.manifest(generation), impulse, generation)
                with log.file, suppress(OSError):
                    log.file.lock()
                    seal_damaged(log, Seal())
            names.discard(root, place)
    survey.require_names(root)
    root.dir.remove(link)


def seal_damaged(log: Log, seal: Seal) -> None:
    """Seal a manifest that can't be read to its end, for writers that still have it open."""
    log.size = log.file.stat().st_size
    for line in lines.scan(log.file.read, 0, log.size):
        if line.record:
            log.end, log.sum = line.end, line.sum
    log.append(seal)


def mark_unfinished(root: Root, impulse: str, purpose: str = "todo") -> None:
    """Leave a note in `tmp/`, so that a beat looks at this thread if the caller dies."""
    root.restore_folders()
    root.dir.open(layout.temp(impulse, purpose), fs.NEW).close()
    root.dir.sync(layout.TEMP)


def remove_blobs(root: Root, parent: fs.Dir, path: str) -> None:
    """Remove a folder of blobs, and the pool's entries that nothing else uses."""
    for name in parent.names(path, fresh=True) if parent.is_dir(path) else ():
        release(root, name, parent.stat(f"{path}/{name}"))
        parent.remove(f"{path}/{name}")
    parent.rmdir(path)


def release(root: Root, name: str, leaving: stat_result | None = None) -> bool:
    """Drop a pool entry that has no other link but `leaving`. A race can only cost sharing."""
    pooled = root.dir.fresh_stat(f"{layout.POOL}/{name}")
    if pooled and pooled.st_nlink <= 1 + bool(leaving and leaving.st_ino == pooled.st_ino):
        root.dir.remove(f"{layout.POOL}/{name}")
        return True
    return False


def remove_folder(root: Root, path: str) -> None:
    """Remove a dead folder or file. A dead symlink may point at a live thread: never follow it."""
    if root.dir.is_dir(path):
        for entry in filter(layout.is_blobs, root.dir.names(path, fresh=True)):
            remove_blobs(root, root.dir, f"{path}/{entry}")
    root.dir.remove(path)


def sweep_generations(root: Root, log: Log) -> None:
    """Remove every generation but the current one, holding the tidy and name locks."""
    entries = log.folder.names(fresh=True)
    if len(layout.generations(entries)) > 1:
        log.folder.sync()  # the new manifest's name, before its other name goes
    for generation in layout.generations(entries):
        if generation != log.generation:
            log.folder.unlink(layout.manifest(generation))
    for entry in entries:
        if entry.startswith(layout.DRAFT):
            log.folder.unlink(entry)
        elif layout.is_blobs(entry) and entry != layout.blobs(log.generation):
            remove_blobs(root, log.folder, entry)
    log.folder.sync()  # before the note goes that would bring a beat back to finish this


def clear_leftovers(root: Root, impulse: str, *, deleted: bool = False) -> None:
    """Clear a thread's entries in `tmp/`, holding the tidy and name locks.

    Only blobs and loose files are written without the name lock, so all else there is dead.
    """
    for area in (layout.TEMP, *([layout.QUARANTINE] if deleted else [])):
        entries = [e for e in root.dir.names(area, fresh=True) if layout.owner_of(e) == impulse]
        if any(entry.endswith(".deleted") for entry in entries):
            root.dir.sync(layout.NAMES)  # a name that outlived these would look like a loss
        # Blobs go first, since their links count; the note that brings a beat back goes last.
        for entry in sorted(entries, key=lambda e: (e.endswith(".todo"), not _is_loose(e))):
            if deleted or not _is_loose(entry):
                remove_folder(root, f"{area}/{entry}")
        if deleted and entries:
            root.dir.sync(area)


def _is_loose(entry: str) -> bool:
    return entry.endswith((".blob", ".file"))


def clear_temp(root: Root) -> int:
    """Finish what crashed processes began, holding the tidy lock. Returns the entries cleared."""
    entries = root.dir.names(layout.TEMP, fresh=True)
    for entry in filter(_is_loose, entries):
        found = root.dir.stat(f"{layout.TEMP}/{entry}")
        if found and clock.now() - found.st_mtime > _TEMP_LIFE_S:
            root.dir.remove(f"{layout.TEMP}/{entry}")
    owners = {layout.owner_of(entry) for entry in entries if not _is_loose(entry)}
    for impulse in sorted(filter(layout.is_impulse, owners)):
        with root.name_lock(impulse), suppress(Damaged, Moved):
            if thread := names.resolve(root, impulse):
                sweep_generations(root, thread[1])
            clear_leftovers(root, impulse)
    return len(set(entries) - set(root.dir.names(layout.TEMP))) if entries else 0
