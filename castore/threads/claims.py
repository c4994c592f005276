"""Claims: one holder of a thread across hosts. A claim is a file lock, so death frees it."""

from contextvars import ContextVar
from typing import Self

from castore import units
from castore.errors import Busy, Conflict
from castore.storage import access, layout
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.system import clock, fs
from castore.text import command, quoted

_POLL_S = 0.02

held: ContextVar[tuple["Lease", ...]] = ContextVar("castore_claims", default=())


class Lease:
    """A claim that is held. Breaking it starts a new epoch, with a new lock file."""

    def __init__(self, root: Root, log: Log) -> None:
        """Take it under the manifest's lock, so that `is_claimed` never gets in the way."""
        self.thread = (root.bonds, log.impulse)
        self.attempt: int | None = None  # set once it stands for an attempt at a run
        self._identity = (log.header.id, log.state.epoch)
        self._file = log.folder.open(layout.claim(log.state.epoch), fs.UPDATE | fs.CREATE)
        if not self._file.lock(wait=False):
            self._file.close()
            raise Busy(
                f"thread {log.name!r} is claimed by another worker",
                hint=f"wait for it; if it is stuck, `castore retry --break {quoted(log.name)}`",
            )

    @property
    def active(self) -> bool:
        return self._file.fd >= 0

    def check(self, log: Log) -> None:
        if self._identity != (log.header.id, log.state.epoch):
            raise Conflict(
                f"this worker's claim on thread {log.name!r} was broken, so its write was refused",
                hint="another worker may have the thread now; stop this one",
            )
        state = log.state
        if self.attempt is not None and (state.attempt, state.status) != (self.attempt, "running"):
            raise Conflict(
                f"thread {log.name!r} is {state.status} now, so this attempt may not go on",
                hint=f"`{command('log', log.name)}` shows who changed it",
            )

    def release(self) -> None:
        self._file.unlock()
        self._file.close()


def check_held(root: Root, log: Log) -> None:
    """Refuse a write from inside a claim that has been broken."""
    for lease in held.get():
        if lease.active and lease.thread == (root.bonds, log.impulse):
            lease.check(log)


def is_claimed(log: Log) -> bool:
    with log.shared:
        path = layout.claim(log.state.epoch)
        if log.folder.network:
            log.folder.names()  # revalidates the folder, in case the name was looked for before
        try:
            with log.folder.open(path) as file:
                free = file.lock(shared=True, wait=False)
                file.unlock()
                return not free
        except FileNotFoundError:
            return False


class Claim:
    """Holds a thread for a `with` or `async with` block."""

    def __init__(self, root: Root, name: str, wait: units.Duration) -> None:
        self._root, self._name = root, name
        self._wait_s = units.seconds(wait, "wait")

    def _lease(self, log: Log) -> Lease:
        with log.exclusive:
            return Lease(self._root, log)

    def _try(self, deadline: float) -> Lease | None:
        try:
            return access.creating(self._root, self._name, self._lease)
        except Busy:
            if clock.now() >= deadline:
                raise
            return None

    def _hold(self, lease: Lease) -> Self:
        self._held = lease
        held.set((*held.get(), lease))
        return self

    def __enter__(self) -> Self:
        deadline = clock.now() + self._wait_s
        while not (lease := self._try(deadline)):
            clock.sleep(_POLL_S)
        return self._hold(lease)

    async def __aenter__(self) -> Self:
        import asyncio

        deadline = clock.now() + self._wait_s
        while not (lease := await asyncio.to_thread(self._try, deadline)):
            await asyncio.sleep(_POLL_S)
        return self._hold(lease)

    def __exit__(self, *_: object) -> None:
        held.set(tuple(lease for lease in held.get() if lease is not self._held))
        self._held.release()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
