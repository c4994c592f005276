"""Keeping entries from the workers while their limits have no room.

This only saves wasted tickets. It is the worker that takes a place, and so holds to the limit.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from castore.heartbeat.heaps import Heap
from castore.runs import limits
from castore.runs.limits import Place
from castore.schema.records import Quota
from castore.storage.root import Root

_LOOK_S = 0.002  # each full limit is asked less often, the more of them there are
_AGAIN_S = 0.5


class Needs(NamedTuple):
    """The limits of an entry's handler, and of the step at which it paused."""

    handler: Quota | None
    step: Quota | None

    @property
    def counts_start(self) -> bool:
        """A handler that comes back for its step must not use the start that the step waits for."""
        return not (self.handler and self.step and self.handler.name == self.step.name)


class Throttles:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._held: dict[Needs, Heap[str, tuple[int, int]]] = {}
        self._closed: dict[Needs, bool] = {}  # whether only a rate has closed it
        self._timers: Heap[Needs, float] = Heap()
        self._ours: Counter[str] = Counter()  # tickets under way, by their handler's limit

    def __len__(self) -> int:
        return sum(map(len, self._held.values()))

    def holds(self, impulse: str, rank: tuple[int, int], needs: Needs, now: float) -> bool:
        """Whether the entry must wait. `released` gives it back, in its turn."""
        if needs not in self._closed:
            if not (wait_s := self._wait_s(needs)):
                return False
            self._close(needs, now, *wait_s)
        self._held.setdefault(needs, Heap()).put(impulse, rank)
        return True

    def _wait_s(self, needs: Needs) -> tuple[float, bool] | None:
        if (quota := needs.handler) and 0 < quota.concurrency <= self._ours[quota.name]:
            return _AGAIN_S, False
        for quota in filter(None, needs):
            place = Place(self._root, quota)
            if place.is_full():
                return max(limits.POLL_S, _LOOK_S * len(self._closed)), False
            if wait_s := place.until_next():
                return wait_s, True
        return None

    def _close(self, needs: Needs, now: float, wait_s: float, is_rate: bool) -> None:
        self._closed[needs] = is_rate
        self._timers.put(needs, now + wait_s)

    def began(self, needs: Needs, now: float) -> None:
        """The next one gives this one time to take its place."""
        if needs.handler:
            self._ours[needs.handler.name] += 1
        gaps = [limits.gap_s(quota) for quota in filter(None, needs)]
        self._close(needs, now, max(*gaps, limits.POLL_S if needs.step else 0), any(gaps))

    def ended(self, needs: Needs, now: float) -> None:
        """It may have ended without a start, as when it was not ready. The limit itself knows."""
        if needs.handler:
            self._ours -= Counter([needs.handler.name])
        if needs in self._closed:
            self._timers.put(needs, now)

    def released(self, now: float) -> Iterator[str]:
        """The first of those held, for each limit that may have room again."""
        for needs in list(self._timers.take_up_to(now)):
            self._closed.pop(needs, None)
            if first := (held := self._held.get(needs, Heap())).first():
                held.discard(first[1])
                self._timers.put(needs, now + _AGAIN_S)  # in case that one has gone since
                yield first[1]
            else:
                self._held.pop(needs, None)

    def reopen(self, now: float) -> None:
        """The clock may have been put back."""
        for needs in {*self._closed, *self._held}:
            self._timers.put(needs, now)

    def next_time(self) -> float | None:
        return first[0] if (first := self._timers.first()) else None

    def waits_for_a_rate(self) -> bool:
        return any(is_rate and self._held.get(needs) for needs, is_rate in self._closed.items())
