"""A heap whose members can be moved and removed."""

import heapq
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
R = TypeVar("R", float, tuple[int, int])


class Heap(Generic[K, R]):
    def __init__(self) -> None:
        self._members: dict[K, tuple[R, int, K]] = {}
        self._items: list[tuple[R, int, K]] = []  # with stale ones, until they come to the top
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._members)

    def put(self, key: K, rank: R) -> None:
        self._members[key] = item = (rank, next(self._numbers), key)
        heapq.heappush(self._items, item)
        if len(self._items) > 2 * len(self._members) + 100:
            self._items = sorted(self._members.values())

    def discard(self, key: K) -> None:
        self._members.pop(key, None)

    def first(self) -> tuple[R, K] | None:
        while self._items and self._members.get(self._items[0][2]) is not self._items[0]:
            heapq.heappop(self._items)
        return (self._items[0][0], self._items[0][2]) if self._items else None

    def take_up_to(self, rank: R) -> Iterator[K]:
        while (first := self.first()) and first[0] <= rank:
            self.discard(first[1])
            yield first[1]
