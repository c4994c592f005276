"""Which changes an owner has had in this process, and from which runs."""

import threading
import weakref
from collections import OrderedDict

_MARKS_MAX = 100_000

_known: dict[int, tuple[weakref.ref[object], "History"]] = {}
_mutex = threading.RLock()


class History:
    """A mark stands for one step's changes."""

    def __init__(self) -> None:
        self.marks: OrderedDict[str, int] = OrderedDict()  # each with its era
        self._run: str | None = None
        self._era = 0  # goes up each time that another run changes the owner

    def note(self, run: str, mark: str) -> None:
        with _mutex:
            self._era += self._run not in (None, run)
            self._run, self.marks[mark] = run, self._era
            if len(self.marks) > _MARKS_MAX:
                self.marks.popitem(last=False)

    def has_moved_on(self, run: str, mark: str) -> bool:
        """Whether putting these changes back could undo another run's."""
        return self._run not in (None, run) or self.marks.get(mark, 0) != self._era


def of(owner: object) -> History:
    identity = id(owner)
    with _mutex:
        if identity not in _known:
            try:
                reference = weakref.ref(owner, lambda _: _known.pop(identity, None))
            except TypeError:  # not everything takes a weak reference
                return History()
            _known[identity] = reference, History()
        return _known[identity][1]
