"""An async handler's own timers, as set by `asyncio.sleep`, `wait_for` and `timeout`.

Each is taken over, so that it rings when the turnstile says. It is named for the last call that
its task made before setting it, and a count: `fetch#2+1`.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from castore.runs.replay import position


class Timer:
    def __init__(self, id: str, handle: Any, on_due: Callable[["Timer"], object]) -> None:
        self.id, self._handle, self._on_due = id, handle, on_due
        self.has_rung = self._is_due = False
        self._callback, self._args = handle._callback, handle._args
        handle._callback, handle._args = self, ()

    def __call__(self) -> None:
        self._is_due = True
        if self.is_set:
            self._on_due(self)

    @property
    def is_set(self) -> bool:
        return not self.has_rung and not self._handle.cancelled()

    def ring(self) -> bool:
        if not self.is_set:
            return False
        self.has_rung = True
        self._handle._loop.call_soon(self._run, context=self._handle._context)
        return True

    def _run(self) -> None:
        if not self._handle.cancelled():
            self._callback(*self._args)

    def release(self) -> None:
        self._on_due = Timer.ring
        if self._is_due:
            self.ring()


class Timers:
    def __init__(self, is_handlers: Callable[[Any], bool], on_due: Callable[[Timer], None]) -> None:
        self._is_handlers, self._on_due = is_handlers, on_due
        self._set: dict[str, Timer] = {}
        self._counts: Counter[str] = Counter()
        self._is_released = False

    def adopt(self, handles: Iterable[Any]) -> None:
        new = [
            each
            for each in handles
            if self._is_handlers(each) and not each._cancelled and type(each._callback) is not Timer
        ]
        if new and not self._is_released:
            self._set = {id: timer for id, timer in self._set.items() if timer.is_set}
            for handle in sorted(new):
                self._counts[after := handle._context.get(position.last_call, "")] += 1
                timer = Timer(f"{after}+{self._counts[after]}", handle, self._on_due)
                self._set[timer.id] = timer

    def ring(self, id: str) -> bool:
        return id in self._set and self._set[id].ring()

    def release(self) -> None:
        self._is_released = True
        for timer in self._set.values():
            timer.release()
