"""A least-recently-used cache with a budget."""

from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(Generic[K, V]):
    """The newest two entries stay whatever they weigh.

    It takes no lock, so threads and signal handlers may share it. Losing a race is only a miss,
    or a wrong total weight that the next count puts right.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.clear()

    def clear(self) -> None:
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._weight = self._puts = 0

    def get(self, key: K) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: K, value: V, weight: int = 1) -> None:
        if key in self._entries:
            self.drop(key)
        self._entries[key] = (value, weight)
        self._weight += weight
        self._puts += 1
        if self._puts > 1000 + len(self._entries):
            self._weight, self._puts = sum(each[1] for each in list(self._entries.values())), 0
        while self._weight > self._budget and len(self._entries) > 2:
            try:
                freed = self._entries.popitem(last=False)[1][1]
            except KeyError:
                return
            self._weight -= freed

    def drop(self, key: K) -> None:
        if old := self._entries.pop(key, None):
            self._weight -= old[1]
