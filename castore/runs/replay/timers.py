"""An async handler's own timers, as set by `asyncio.sleep`, `wait_for` and `timeout`.

Each is taken over as it is set, so that it rings when the turnstile says. It is named for the last
call that its task made before setting it, and a count: `fetch#2+1` for a sleep, and `fetch#2!1` for
a timeout. So a handler that polls more often in a replay still has the same timeouts.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, NamedTuple

from castore.runs.replay import position

_SLEEP = "_set_result_unless_cancelled"  # the callback of `asyncio.sleep`


class Name(NamedTuple):
    series: str
    number: int


class Timer:
    handle: asyncio.TimerHandle

    def __init__(
        self, name: Name, callback: Callable[[], object], context: Context, timers: "Timers"
    ) -> None:
        self.name, self._callback, self._context, self._timers = name, callback, context, timers
        self.has_rung = self.is_due = False

    def __call__(self) -> None:
        self.is_due = True
        if self.is_set:
            self._timers.on_due(self)

    @property
    def is_set(self) -> bool:
        return not self.has_rung and not self.handle.cancelled()

    def ring(self) -> bool:
        if not self.is_set:
            return False
        self.has_rung = True
        self._timers.loop.call_soon(self._run, context=self._context)
        return True

    def _run(self) -> None:
        if not self.handle.cancelled():
            self._callback()


class Timers:
    """Those of one run in one loop. `counts` is shared by all of the run's loops."""

    def __init__(
        self, counts: Counter[str], on_set: Callable[[], None], on_due: Callable[[Timer], object]
    ) -> None:
        self.loop, self.on_due = asyncio.get_running_loop(), on_due
        self._counts, self._on_set = counts, on_set
        self._set: dict[Name, Timer] = {}
        self._sweep_at = 100
        if not isinstance(self.loop.call_at, partial):
            with suppress(AttributeError):  # a loop that takes no attributes keeps its timers
                for method in ("call_at", "call_later"):
                    setattr(self.loop, method, partial(_set, self.loop, getattr(self.loop, method)))

    def take(self, callback: Callable[..., object], args: Iterable[Any], context: Context) -> Timer:
        if len(self._set) > self._sweep_at:
            self._set = {name: timer for name, timer in self._set.items() if timer.is_set}
            self._sweep_at = 100 + 2 * len(self._set)
        mark = "+" if getattr(callback, "__name__", "") == _SLEEP else "!"
        self._counts[series := context.get(position.last_call, "") + mark] += 1
        name = Name(series, self._counts[series])
        timer = self._set[name] = Timer(name, partial(callback, *args), context, self)
        self._on_set()
        return timer

    def adopt(self, handles: Iterable[Any]) -> None:
        """For a loop that the handler has started itself: those set before its first step."""
        for handle in sorted(each for each in handles if not each.cancelled()):
            timer = self.take(handle._callback, handle._args, handle._context)
            timer.handle, handle._callback, handle._args = handle, timer, ()

    def is_past(self, name: Name) -> bool:
        """Whether it has been set, and has rung or been cancelled since."""
        timer = self._set.get(name)
        return name.number <= self._counts[name.series] and not (timer and timer.is_set)

    def ring(self, name: Name) -> bool:
        return name in self._set and self._set[name].ring()

    def release(self) -> None:
        self.on_due = Timer.ring
        for timer in self._set.values():
            if timer.is_due:
                timer.ring()


def _set(
    loop: asyncio.AbstractEventLoop,
    method: Callable[..., asyncio.TimerHandle],
    /,
    when: float,
    callback: Callable[..., object],
    *args: Any,
    context: Context | None = None,
) -> asyncio.TimerHandle:
    """A loop's `call_at` or `call_later`. All but a handler's own timers pass straight through."""
    here = position.current.get() if context is None else context.get(position.current)
    turnstile = here.scope.run.turnstiles.get(loop) if here and here.step is None else None
    if turnstile is None or turnstile.is_closed or type(callback) is Timer:
        return method(when, callback, *args, context=context)
    timer = turnstile.timers.take(callback, args, copy_context() if context is None else context)
    try:
        timer.handle = method(when, timer, context=Context())
    except BaseException:
        timer.has_rung = True
        raise
    return timer.handle


class Unrecorded:
    """The timers that have come due and are in no record yet, in order.

    A heartbeat may ring millions of times during one step, so they are kept as spans: `+1..900`.
    """

    def __init__(self) -> None:
        self.total = self._forgotten = 0  # counted from the start of the attempt
        self._spans: deque[tuple[str, range]] = deque()

    def add(self, name: Name) -> None:
        first = name.number
        if self._spans and (last := self._spans[-1])[0] == name.series and last[1].stop == first:
            first = self._spans.pop()[1].start
        self._spans.append((name.series, range(first, name.number + 1)))
        self.total += 1

    def spelled(self, up_to: int) -> list[str]:
        found, left = [], up_to - self._forgotten
        for series, numbers in self._spans:
            if left <= 0:
                break
            first, last = numbers[0], numbers[:left][-1]
            found.append(f"{series}{first}" + f"..{last}" * (last > first))
            left -= len(numbers)
        return found

    def forget(self, up_to: int) -> None:
        while (left := up_to - self._forgotten) > 0:
            series, numbers = self._spans.popleft()
            self._forgotten += len(numbers[:left])
            if numbers[left:]:
                self._spans.appendleft((series, numbers[left:]))


def names(spans: Iterable[str]) -> Iterator[Name]:
    for span in spans:
        series = span.rstrip("0123456789.")
        first, _, last = span.removeprefix(series).partition("..")
        yield from (Name(series, n) for n in range(int(first), int(last or first) + 1))
