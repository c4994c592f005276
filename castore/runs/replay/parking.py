"""When a cancel is no decision of the handler's, and comes only of its unwinding for a gate.

A task group cancels its other tasks when one parks, and so may a `finally` block. The run will come
back and not do so, so those steps must not be recorded as cancelled.

Such cancels come from the moment of parking until the handler is still. A task may have more to
unwind after that, as when it closes a connection, so the same holds each time that task wakes.
"""

import asyncio
import gc
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any


class Parking:
    """`is_handlers` tells the handler's contexts from those of its steps and of other runs."""

    def __init__(
        self,
        when_still: Callable[[Callable[[], object]], None],
        is_handlers: Callable[[Context], bool],
    ) -> None:
        self._when_still, self._is_handlers = when_still, is_handlers
        self._depth = 0
        self._ran: set[Any] = set()  # the tasks that may have run meanwhile
        self._is_blind = False  # whether any may have

    @property
    def is_under_way(self) -> bool:
        return self._depth > 0

    def until_still(self, task: object = None) -> None:
        self._depth += 1
        self._ran.add(task or asyncio.current_task())
        self.look(is_blind=False)
        self.end()

    def begin(self) -> None:
        """For a gate in a thread, whose task is not known."""
        self._depth, self._is_blind = self._depth + 1, True

    def end(self) -> None:
        self._when_still(self._close)

    def look(self, *, is_blind: bool) -> None:
        """Note the tasks that are about to run. `is_blind`: there will be no look for a while."""
        ready = getattr(asyncio.get_running_loop(), "_ready", None)
        self._is_blind |= is_blind or ready is None
        owners = (getattr(handle._callback, "__self__", None) for handle in list(ready or ()))
        self._ran.update(each for each in owners if isinstance(each, asyncio.Task))

    def _close(self) -> None:
        self._depth -= 1
        if self._depth:
            return
        tasks: set[Any] = asyncio.all_tasks() if self._is_blind else self._ran
        for task in tasks:
            if self._waits_in_handler(task) and _is_unwinding(task.get_coro()):
                task._fut_waiter.add_done_callback(partial(self._woken, task), context=Context())
        self._ran, self._is_blind = set(), False

    def _woken(self, task: object, _: object) -> None:
        """It has just gone on, and whatever it cancelled has yet to learn of that."""
        self.until_still(task)

    def _waits_in_handler(self, task: Any) -> bool:
        waking = getattr(getattr(task, "_fut_waiter", None), "_callbacks", None) or ()
        return any(
            getattr(callback, "__self__", None) is task and self._is_handlers(context)
            for callback, context in waking
        )


def _is_unwinding(coroutine: Any) -> bool:
    """Whether it waits in a block that `except Exception` could not have led to.

    Only the garbage collector's view shows the exception that a suspended coroutine is handling.
    """
    while coroutine is not None:
        for held in gc.get_referents(coroutine):
            if issubclass(type(held), BaseException) and not isinstance(held, Exception):
                return True
        coroutine = getattr(coroutine, "cr_await", None)
    return False
