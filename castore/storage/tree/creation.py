"""Making a thread. It appears whole, with its first records, or not at all."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from castore.schema.records import Header, Origin
from castore.storage import layout
from castore.storage.content import pool
from castore.storage.content.scratch import Scratch
from castore.storage.layout import Place
from castore.storage.log.manifest import Draft, Log, Moved, may_land
from castore.storage.root import Root
from castore.storage.tree import names, placement
from castore.storage.tree.counter import Counter, counter
from castore.system import fs, host, shelter
from castore.text import is_utf8, storable


@shelter.sheltered
def create(
    root: Root,
    name: str,
    fill: Callable[[Draft], object] | None = None,
    *,
    staged: bool = False,
    in_order: bool = False,
) -> Log | None:
    """Make a thread with what `fill` appends under the name's lock. None if it was there already.

    With `in_order`, no later staging number is given out until the thread can be seen.
    """
    impulse = layout.impulse_of(name)
    with root.name_lock(impulse):
        if names.resolve(root, impulse):
            return None
        root.raise_format()
        with ExitStack() as ordering:
            header = _header(name, ordering.enter_context(counter(root, durable=staged)))
            if not in_order:
                ordering.close()
            with building(root, Place(layout.AGENDA, header.beat, impulse)) as folder:
                _write(folder, impulse, header, fill)
        return _opened(root, folder, impulse)


def assemble(
    root: Root, name: str, fill: Callable[[Draft, Scratch], object], origin: Origin | None = None
) -> Log | None:
    """As `create`, for a thread that takes long to fill: no lock is held meanwhile."""
    impulse = layout.impulse_of(name)
    if names.find(root, impulse):
        return None
    with Scratch(root, impulse) as scratch:
        scratch.open()
        header = _next_header(root, name)
        header.origin = origin
        root.dir.mkdir(path := f"{scratch.path}/thread")
        _write(root.dir.enter(path), impulse, header, lambda draft: fill(draft, scratch))
        return _put_in(root, path, Place(layout.AGENDA, header.beat, impulse))


@shelter.sheltered
def _next_header(root: Root, name: str) -> Header:
    with counter(root) as count:
        return _header(name, count)


@shelter.sheltered
def _put_in(root: Root, path: str, place: Place) -> Log | None:
    with root.name_lock(place.impulse):
        if names.resolve(root, place.impulse):
            return None
        root.raise_format()
        with building(root, place, path) as folder:
            pass
        return _opened(root, folder, place.impulse)


def _header(name: str, count: Counter) -> Header:
    text = storable(name, len(name))
    header = Header(text, host.token(), count.next_seq(), count.beat, layout.FORMAT)
    if not is_utf8(name):
        header.name_bytes = name.encode(errors="surrogatepass")
    return header


def _write(
    folder: fs.Dir, impulse: str, header: Header, fill: Callable[[Draft], object] | None
) -> None:
    draft = Draft(folder, folder.open(layout.manifest(0), fs.NEW), impulse, 0)
    with draft.file:
        draft.begin(header)
        if fill:
            fill(draft)
        draft.file.sync()


def _opened(root: Root, folder: fs.Dir, impulse: str) -> Log:
    with may_land():
        log = Log.attach(folder, layout.manifest(0), impulse, 0)
        log.refresh()
    log.anchored = True
    root.logs.put(impulse, log)
    return log


@contextmanager
def building(root: Root, place: Place, made: str | None = None) -> Iterator[fs.Dir]:
    """A folder in `tmp/`, new or `made` elsewhere, that becomes the thread at `place`.

    The name's lock is held.
    """
    temp = layout.temp(place.impulse, "new")
    for last_try in (False, True):
        try:
            root.dir.rename(made, root.dir, temp) if made else root.dir.mkdir(temp)
            break
        except FileNotFoundError:
            if last_try:
                raise
            root.restore_folders()
    try:
        folder = root.dir.enter(temp)
        yield folder
        link = layout.name_link(place.impulse)
        if not root.dir.symlink(place.target, link) and root.dir.readlink(link) != place.target:
            raise Moved
        folder.sync()
        root.dir.sync(layout.NAMES)
        with may_land():
            placement.put_in(root, place, lambda: root.dir.rename(temp, root.dir, place.path))
    except BaseException:
        with suppress(OSError):
            pool.remove(root, root.dir, temp)
        raise
