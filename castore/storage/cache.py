"""A least-recently-used cache with a budget."""

import os
import threading
import weakref
from collections import OrderedDict
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_caches: "weakref.WeakSet[Cache[Any, Any]]" = weakref.WeakSet()


class Cache(Generic[K, V]):
    """Safe across threads. The newest two entries stay whatever they weigh."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.clear()
        _caches.add(self)

    def clear(self) -> None:
        self._mutex = threading.Lock()
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._weight = 0

    def get(self, key: K) -> V | None:
        try:  # no mutex: each of these is atomic, and losing a race is only a miss
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: K, value: V, weight: int = 1) -> None:
        with self._mutex:
            if old := self._entries.pop(key, None):
                self._weight -= old[1]
            self._entries[key] = (value, weight)
            self._weight += weight
            while self._weight > self._budget and len(self._entries) > 2:
                self._weight -= self._entries.popitem(last=False)[1][1]

    def drop(self, key: K) -> None:
        with self._mutex:
            if old := self._entries.pop(key, None):
                self._weight -= old[1]


def _clear_inherited() -> None:
    """In a forked child a mutex may be held for ever, and cached descriptors are closed."""
    for cache in list(_caches):
        cache.clear()


os.register_at_fork(after_in_child=_clear_inherited)
