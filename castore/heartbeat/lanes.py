"""Whose turn it is in each lane."""

from castore.heartbeat.heaps import Heap


class Lanes:
    """The first is the one that has a worker, or else the one that was staged first."""

    def __init__(self) -> None:
        self._members: dict[str, Heap[str, tuple[int, int]]] = {}
        self._lane_of: dict[str, str] = {}

    def join(self, impulse: str, lane: str, seq: int, *, has_worker: bool) -> None:
        self._lane_of[impulse] = lane
        self._members.setdefault(lane, Heap()).put(impulse, (not has_worker, seq))

    def leave(self, impulse: str) -> str | None:
        """Returns the lane that it was in."""
        if (lane := self._lane_of.pop(impulse, None)) is not None:
            self._members[lane].discard(impulse)
            if not self._members[lane]:
                del self._members[lane]
        return lane

    def first(self, lane: str) -> str | None:
        first = self._members[lane].first() if lane in self._members else None
        return first[1] if first else None
