"""One override on many threads. A thread that refuses it does not stop the rest."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from castore.errors import Busy, Error, UsageError
from castore.schema import records as r
from castore.storage import access
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.threads import listing
from castore.threads.claims import status_of


@dataclass(frozen=True)
class Override:
    """How it went for one thread. `status` is as it is afterwards; `step` is the slot settled."""

    thread: str
    status: str | None
    dry_run: bool
    step: str | None = None
    error: str = ""
    busy: bool = False


def apply(
    root: Root,
    threads: Sequence[str] | None,
    status: str | Iterable[str] | None,
    match: str | None,
    dry_run: bool,
    action: Callable[[Log], str | None],
) -> list[Override]:
    if threads is None and status is None and match is None:
        raise UsageError("no thread is chosen", hint="name some, or choose by status or by match")
    wanted = listing.statuses(status)
    if threads is None:  # finished threads take no override, so a pattern passes over them
        unfinished = wanted if status is not None else wanted - set(r.FINISHED)
        threads = list(listing.select(root, unfinished, match, lambda log: log.name))

    def once(log: Log) -> Override | None:
        if status_of(log) not in wanted:
            return None
        step = None if dry_run else action(log)
        return Override(log.name, status_of(log), dry_run, step)

    results = []
    for name in [threads] if isinstance(threads, str) else threads:
        try:
            if fnmatchcase(name, match or "*") and (result := access.existing(root, name, once)):
                results.append(result)
        except Error as error:
            busy = isinstance(error, Busy)
            results.append(Override(name, None, dry_run, error=str(error), busy=busy))
    return results
