"""Replacing a manifest with a new generation, which is how anything is ever dropped from one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from castore.schema.records import Header, Seal
from castore.storage import layout
from castore.storage.log.manifest import Draft, Log
from castore.storage.root import Root
from castore.storage.tree import names, removal
from castore.system import fs, host


@contextmanager
def locked(root: Root, impulse: str, *, wait: bool) -> Iterator[Log | None]:
    """A thread under all three locks; None if it is gone, or a backup is running and not `wait`."""
    with root.tidy_lock(wait=wait) as held:
        if not held:
            yield None
            return
        with root.name_lock(impulse):
            found = names.resolve(root, impulse)
            if found is None:
                yield None
                return
            with found[1].exclusive:
                yield found[1]


def supersede(
    root: Root,
    old: Log,
    header: Header,
    fill: Callable[[Draft], object],
    seal: Callable[[Seal], object],
) -> None:
    """Write the next generation with `fill`, and switch to it. All three locks are held."""
    folder, generation = old.folder, old.generation + 1
    removal.sweep_generations(root, old)
    removal.mark_unfinished(root, old.impulse)
    entry = layout.DRAFT + host.token()
    draft = Draft(folder, folder.open(entry, fs.NEW), old.impulse, generation)
    try:
        draft.append(replace(header, generation=generation))
        fill(draft)
        draft.file.sync()
        folder.sync()
    except Exception:
        draft.close()
        removal.sweep_generations(root, old)
        raise
    draft.close()
    seal(Seal(entry))  # the commit point: from here on, any lookup finishes the switch
    folder.link(entry, folder, layout.manifest(generation))
    root.logs.drop(old.impulse)
    old.close()
    removal.sweep_generations(root, draft)
    removal.clear_leftovers(root, old.impulse)
