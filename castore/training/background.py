"""Saves that go on while their caller does.

Each takes a snapshot on the caller's thread, then waits on a thread of its own for the saves to
the same castore thread that came before it. All else that a handle does waits for them too.

A signal handler may save in the middle of any of this, so the main thread holds no lock here. It
joins the queue, and looks at it, through its stand-in: a handler's look then comes after the
joining that it interrupted.
"""

import _thread
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from castore.errors import Conflict
from castore.storage.content.packing import Encoded
from castore.storage.root import Root
from castore.system import shelter
from castore.training import snapshots

T = TypeVar("T")
Key = tuple[str, str]  # a store's real path, and a thread's name

BUDGET_BYTES = 256 * 2**20  # for all snapshots together; one that is larger goes alone
_LEAST_BYTES = 16 * 2**20  # what a small one counts for, which bounds their number too


class _Pending(Future[T]):
    """`result` waits without the base class's Condition, which the main thread must not hold."""

    def __init__(self, key: Key, weight: int) -> None:
        super().__init__()
        self.key, self.weight = key, weight
        self.error: BaseException | None = None
        self.ended = self.reported = False
        self._pid = os.getpid()
        self._sleepers: list[_thread.LockType] = []
        self._job: shelter.Job[None] | None = None

    def begin(self, earlier: list["_Pending[Any]"], work: list[Callable[[], T]]) -> None:
        self.set_running_or_notify_cancel()
        self._job = shelter.start(self._run, earlier, work)

    def _run(self, earlier: list["_Pending[Any]"], work: list[Callable[[], T]]) -> None:
        """`work` is taken out of its list, so that the snapshot is freed before the end is told."""
        try:
            while earlier:
                earlier.pop().wait()
            self._value = work.pop()()
        except BaseException as error:
            self.error = _without_frames(error)
            error.add_note(f"raised by a background save of thread {self.key[1]!r}")
            _failed.append(self)
        self.ended = True
        _unfinished.remove(self)
        for sleeper in self._sleepers.copy():
            sleeper.release()
        self.set_exception(self.error) if self.error else self.set_result(self._value)

    def wait(self, timeout: float | None = None) -> None:
        if not self.ended and self._pid != os.getpid():
            raise Conflict(
                "this save belongs to the process that this one was forked from",
                hint="wait for it before the fork",
            )
        sleeper = _thread.allocate_lock()
        sleeper.acquire()
        self._sleepers.append(sleeper)
        if not self.ended and not sleeper.acquire(True, -1 if timeout is None else max(timeout, 0)):
            raise TimeoutError(f"the save of thread {self.key[1]!r} is still under way")

    def wait_for_callbacks(self) -> None:
        if self._job:
            self._job.wait()

    def done(self) -> bool:
        return self.ended

    def running(self) -> bool:
        return not self.ended

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait(timeout)
        self.reported = True
        return self.error

    def result(self, timeout: float | None = None) -> T:
        if error := self.exception(timeout):
            raise error
        return self._value


_unfinished: list[_Pending[Any]] = []  # oldest first
_failed: list[_Pending[Any]] = []  # whose errors no later save has raised
_joining = _thread.allocate_lock()
_in_use = _hooked = _leaving = False


def _without_frames(error: BaseException) -> BaseException:
    """A traceback's variables would keep the snapshot for as long as the error is kept."""
    cause: BaseException | None = error
    for _ in range(20):
        if cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__cause__ or cause.__context__
    return error


def _key(root: Root, name: str) -> Key:
    return os.path.realpath(root.bonds), name


def save(
    root: Root,
    name: str,
    encoded: Mapping[str, Encoded],
    write: Callable[[Mapping[str, Encoded]], T],
) -> "Future[T]":
    """Call `write` with a snapshot of `encoded`, in its turn."""
    global _in_use
    weight = max(snapshots.size_of(encoded), _LEAST_BYTES)
    while (ahead := _unfinished.copy()) and weight + sum(e.weight for e in ahead) > BUDGET_BYTES:
        ahead[0].wait()
    _raise_failure(key := _key(root, name))
    pending: _Pending[T] = _Pending(key, weight)
    _in_use = True
    work: list[Callable[[], T]] = [partial(write, snapshots.take(encoded))]
    shelter.call(_join, pending, work)
    if _leaving:  # nothing would wait for it later
        pending.result()
    return pending


def _join(pending: _Pending[T], work: list[Callable[[], T]]) -> None:
    global _hooked, _leaving
    with _joining:
        shelter.check_wanted()
        if not _hooked:
            try:  # unlike `atexit`, this runs in the children that multiprocessing forks
                threading._register_atexit(_leave)  # type: ignore[attr-defined]
            except RuntimeError:
                _leaving = True
            _hooked = True
        earlier = [each for each in _unfinished.copy() if each.key == pending.key]
        _unfinished.append(pending)
    pending.begin(earlier, work)


def under_way(root: Root, name: str | None = None) -> list[_Pending[Any]]:
    """This process's unfinished saves to that thread, or to all in the store."""
    if not (_in_use and (ahead := shelter.call(_unfinished.copy))):
        return []
    store = os.path.realpath(root.bonds)
    return [each for each in ahead if each.key[0] == store and name in (None, each.key[1])]


def wait(root: Root, name: str | None = None) -> None:
    for each in under_way(root, name):
        each.wait()


def settle(root: Root, name: str) -> None:
    """What comes before a blocking save: wait, and raise a failure that no save has raised."""
    wait(root, name)
    if _failed:
        _raise_failure(_key(root, name))


def _raise_failure(key: Key) -> None:
    if found := [each for each in _failed.copy() if each.key == key]:
        for each in found:
            with suppress(ValueError):  # a signal handler's save has just raised it too
                _failed.remove(each)
        assert found[0].error is not None
        found[0].error.add_note("the save that raises it now was not made either: call it again")
        raise found[0].error


def _leave() -> None:
    global _leaving
    _leaving = True
    while ahead := _unfinished.copy():
        ahead[0].wait()
        ahead[0].wait_for_callbacks()
    for each in _failed:
        if not each.reported:
            print(
                f"castore: a background save of thread {each.key[1]!r} failed: {each.error}",
                file=sys.stderr,
            )


def _start_afresh() -> None:
    global _joining
    _joining = _thread.allocate_lock()
    _unfinished.clear()
    _failed.clear()


os.register_at_fork(after_in_child=_start_afresh)
