"""When a thread pool hands over what a job has given, and whether anyone waits for that yet.

No pool tells a job which future is its own, so that is read from the pool's frames on the stack.
"""

import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary

_PYTHONS, _ANYIOS = "concurrent.futures.thread", "anyio._backends._asyncio"
_PATIENCE_S = 1.0
_last: WeakKeyDictionary[Any, list[Callable[[], object]]] = WeakKeyDictionary()  # by future


class Jobs:
    """The jobs of Python's own pools in which an attempt's steps are replayed.

    A replayed step takes no time, and `as_completed` has no order for jobs that are done before it
    is called. So such a step first waits until the handler waits for one of them.
    """

    def __init__(self) -> None:
        self._futures: set[Any] = set()
        self._patience_s = _PATIENCE_S

    def wait_until_wanted(self, at_most_s: float) -> None:
        """Each wait in vain halves the next."""
        future, find_pool = _pythons_future(), _local(_PYTHONS, "executor_reference")
        if future is None or find_pool is None or future in self._futures:
            return
        self._futures.add(future)
        pool, patience_s = find_pool(), self._patience_s
        deadline = time.monotonic() + min(at_most_s, patience_s)
        while pool and not (pool._shutdown or future._done_callbacks or self._is_any_awaited()):
            if time.monotonic() >= deadline:
                self._patience_s = patience_s / 2
                break
            time.sleep(0.001)
        future.add_done_callback(self._futures.discard)

    def _is_any_awaited(self) -> bool:
        return any(each._waiters or each._condition._waiters for each in self._futures.copy())


def at_handover(after: Callable[[], object], before: Callable[[], object]) -> None:
    """Call these around the end of this thread's job, if its pool is Python's own or AnyIO's.

    `before` comes ahead of anything that the job's outcome makes a task schedule, and `after` once
    the task has been told. They are called in this thread or on that task's loop.
    """
    if future := _pythons_future():
        _in_thread(future, before, after)
    elif future := _local(_ANYIOS, "future"):
        _on_loop(future, before, after)


def last_at_handover(after: Callable[[], object]) -> None:
    """As `at_handover`, but in place of what this job gave here before."""
    if future := _pythons_future() or _local(_ANYIOS, "future"):
        last = _last.setdefault(future, [])
        is_first, last[:] = not last, [after]
        if is_first:
            at_handover(lambda: last.pop()(), before=bool)


def _pythons_future() -> Any:
    return getattr(_local(_PYTHONS, "work_item"), "future", None)


def _local(module: str, name: str) -> Any:
    """From the innermost of that module's frames that has it, on this thread's stack."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == module and name in frame.f_locals:
            return frame.f_locals[name]
    return None


def _in_thread(future: Any, before: Callable[[], object], after: Callable[[], object]) -> None:
    """The loop may have yet to add its callback, so `after` is put last only at the end."""

    def first(done: Any) -> None:
        before()
        done._done_callbacks.append(lambda _: after())

    future._done_callbacks.insert(0, first)


def _on_loop(future: Any, before: Callable[[], object], after: Callable[[], object]) -> None:
    def both(_: object) -> None:
        before()
        after()

    with suppress(RuntimeError):  # the loop has been closed
        future.get_loop().call_soon_threadsafe(future.add_done_callback, both, context=Context())
