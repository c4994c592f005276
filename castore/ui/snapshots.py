"""Work that grows with the store is done off the request's path, so that pages stay quick."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_QUICK_S = 0.15
_FIRST_WAIT_S = 1.0


class Snapshot(Generic[T]):
    """The latest result of `take`. It is taken again only while someone asks for it.

    On a small store every request waits for its own. On a large one a request gets the last,
    and between two takings there is a rest of `rest` times what one cost.
    """

    def __init__(self, take: Callable[[], T], rest: float) -> None:
        self._take, self._rest = take, rest
        self._mutex = threading.Lock()
        self._taker: threading.Thread | None = None
        self._outcome: T | Exception | None = None
        self._began, self._cost_s, self._expired = -math.inf, 0.0, -math.inf

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._began

    def expire(self) -> None:
        """The store has changed, so cut the rest short."""
        self._expired = time.monotonic()

    def get(self, *, wait: bool = True) -> T | None:
        """None until the first is ready."""
        if wait and self._cost_s < _QUICK_S and (earlier := self._taker):
            earlier.join(2 * _QUICK_S)  # it began before this request, so it will not do
            wait = not earlier.is_alive()
        with self._mutex:
            is_quick = self._cost_s < _QUICK_S
            is_rested = self.age_s > (1 + self._rest) * self._cost_s or self._expired > self._began
            is_new = not (self._taker and self._taker.is_alive()) and (is_quick or is_rested)
            if is_new:
                self._taker = threading.Thread(target=self._run, daemon=True)
                self._taker.start()
            taker = self._taker
        if taker and is_quick and wait:
            taker.join(_FIRST_WAIT_S if is_new and self._outcome is None else 2 * _QUICK_S)
        if isinstance(outcome := self._outcome, Exception):
            raise outcome.with_traceback(None)
        return outcome

    def _run(self) -> None:
        began, outcome = time.monotonic(), self._outcome
        try:
            outcome = self._take()
        except Exception as error:  # for the page to show
            outcome = error
        if self._outcome is None:  # it filled the caches, so its cost says little of the next
            self.expire()
        self._began, self._cost_s, self._outcome = began, time.monotonic() - began, outcome
