"""Creating threads and committing to them: the one write path."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from castore.errors import Error, NotFound, StorageError
from castore.schema.records import Header, Origin, Record, State
from castore.storage import layout
from castore.storage.layout import Place
from castore.storage.log.manifest import Draft, Log, Moved
from castore.storage.root import Root
from castore.storage.tree import names, placement, removal, survey
from castore.storage.tree.counter import counter
from castore.system import fs, host
from castore.text import choices_hint, is_utf8, nearest, storable

T = TypeVar("T")
R = TypeVar("R", bound=Record)

_TRIES = 200


def using(root: Root, name: str, work: Callable[[Log | None], T], known: Log | None = None) -> T:
    """Call `work` with the thread's manifest, or None, and again if that is replaced meanwhile.

    A `known` manifest is tried first, as it is: for work that will lock it anyway.
    """
    untried = [known] if known and known.file.fd >= 0 else []

    def once() -> T:
        return work(untried.pop() if untried else names.find(root, layout.impulse_of(name)))

    return retrying(root, name, once)


def retrying(root: Root, name: str, work: Callable[[], T]) -> T:
    for _ in range(_TRIES):
        try:
            return work()
        except Moved:
            continue
        except OSError as error:
            if isinstance(error, Error):
                raise
            if error.errno != errno.ESTALE:
                raise root.explain(error, name) from error
            root.logs.clear()
    raise StorageError(
        f"thread {name!r} was replaced {_TRIES} times in a row while in use",
        hint="check the mount for stale file handles, then run `castore verify`",
    )


def existing(root: Root, name: str, work: Callable[[Log], T]) -> T:
    """As `using`, for a thread that must be there."""

    def required(log: Log | None) -> T:
        if log is None:
            raise no_such_thread(root, name)
        return work(log)

    return using(root, name, required)


def creating(root: Root, name: str, work: Callable[[Log], T]) -> T:
    """As `using`, making an empty thread if there is none."""
    return using(root, name, lambda log: work(log or create(root, name)[0]))


def no_such_thread(root: Root, name: str) -> NotFound:
    spelled = {impulse.partition("+")[0]: impulse for impulse in survey.impulses(root)[:20_000]}
    known = []
    with suppress(Error, OSError, Moved):
        if (close := nearest(name, spelled)) and (log := names.peek(root, spelled[close])):
            known.append(log.name)
    hint = choices_hint(name, known, "`castore ls` lists the threads")
    return NotFound(f"there is no thread {name!r} in {root.path}", hint=hint)


def create(
    root: Root,
    name: str,
    fill: Callable[[Draft], object] | None = None,
    *,
    origin: Origin | None = None,
    in_order: bool = False,
) -> tuple[Log, bool]:
    """Make a thread, whole or not at all, with the records that `fill` appends.

    Returns its manifest, and false if the thread was there already. With `in_order`, no later
    staging number is given out until the thread can be seen.
    """
    impulse = layout.impulse_of(name)
    with root.name_lock(impulse), ExitStack() as ordering:
        if found := names.resolve(root, impulse):
            return found[1], False
        count = ordering.enter_context(counter(root, durable=fill is not None))
        header = Header(
            storable(name, len(name)), host.token(), count.next_seq(), count.beat, layout.FORMAT
        )
        if not in_order:
            ordering.close()
        header.origin = origin
        if not is_utf8(name):
            header.name_bytes = name.encode(errors="surrogatepass")
        with building(root, Place(layout.AGENDA, header.beat, impulse)) as folder:
            draft = Draft(folder, folder.open(layout.manifest(0), fs.NEW), impulse, 0)
            draft.append(header)
            if fill:
                fill(draft)
            draft.file.sync()
            draft.close()
        log = names.open_folder(folder, impulse)
    log.anchored = True
    root.logs.put(impulse, log)
    return log, True


@contextmanager
def building(root: Root, place: Place) -> Iterator[fs.Dir]:
    """A temporary folder that becomes the thread at `place`, under the name lock."""
    temp = layout.temp(place.impulse, "new")
    try:
        root.dir.mkdir(temp)
    except FileNotFoundError:
        root.restore_folders()
        root.dir.mkdir(temp)
    try:
        folder = root.dir.enter(temp)
        yield folder
        link = layout.name_link(place.impulse)
        if not root.dir.symlink(place.target, link) and root.dir.readlink(link) != place.target:
            raise Moved
        folder.sync()
        root.dir.sync(layout.NAMES)
        placement.put_in(root, place, lambda: root.dir.rename(temp, root.dir, place.path))
    except BaseException:
        with suppress(OSError):
            removal.remove_folder(root, temp)
        raise


def commit(root: Root, log: Log, decide: Callable[[State], R | None]) -> R | None:
    """Append what `decide` returns for the latest state, all under the manifest's lock.

    `decide` may raise to refuse the write, and may be called twice.
    """
    with log.exclusive:
        record = decide(log.state)
        if record is None:
            return None
        if log.state.shelf == "agenda":
            return _append(root, log, record)
    with root.name_lock(log.impulse), log.exclusive:
        record = decide(log.state)
        if record is None:
            return None
        placement.wake(root, log)
        return _append(root, log, record)


def _append(root: Root, log: Log, record: R) -> R:
    if not log.anchored:
        log.folder.sync("..")  # its maker may have died between the rename and the sync
        log.anchored = True
    try:
        log.append(record)
    except OSError as error:
        if error.errno == errno.ESTALE:  # it may have landed, so planning again could repeat it
            raise OSError(errno.EIO, f"{error.strerror} during a write") from error
        raise
    if root.on_commit:
        root.on_commit(record)
    return record


def visit(root: Root, impulse: str, work: Callable[[Log], T]) -> T | None:
    """Call `work` on a thread met in a listing; None if it has gone since."""

    def once() -> T | None:
        log = names.peek(root, impulse)
        return work(log) if log else None

    return retrying(root, impulse, once)
