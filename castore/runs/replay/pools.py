"""The moment when a thread pool hands over what its thread's job has given.

No pool tells a job which future is its own, so that is read from the pool's frames on the stack.
"""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any


def at_handover(after: Callable[[], object], before: Callable[[], object] = bool) -> None:
    """Call these around the end of this thread's job, if its pool is Python's own or AnyIO's.

    `before` comes ahead of anything that the job's outcome makes a task schedule, and `after` once
    the task has been told. They are called in this thread or on that task's loop.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module == "concurrent.futures.thread":
            if future := getattr(frame.f_locals.get("self"), "future", None):
                return _in_thread(future, before, after)
        elif module == "anyio._backends._asyncio" and (future := frame.f_locals.get("future")):
            return _on_loop(future, before, after)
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
