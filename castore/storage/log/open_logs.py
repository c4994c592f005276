"""The manifests that stay open between calls. All stores of a process share one budget."""

import os
import weakref
from collections import OrderedDict
from contextlib import suppress

from castore.storage.log.manifest import Log
from castore.system import descriptors, fs

_by_age: "OrderedDict[tuple[int, str], weakref.ref[OpenLogs]]" = OrderedDict()


class OpenLogs:
    """One store's, by impulse. A manifest that is dropped closes when its last user is done."""

    def __init__(self) -> None:
        self._logs: dict[str, Log] = {}

    def get(self, impulse: str) -> Log | None:
        try:
            _by_age.move_to_end((id(self), impulse))
            return self._logs[impulse]
        except KeyError:
            return None

    def put(self, impulse: str, log: Log) -> None:
        _by_age.pop((id(self), impulse), None)
        _by_age[id(self), impulse] = weakref.ref(self)
        self._logs[impulse] = log
        _shed(descriptors.open_threads())

    def drop(self, impulse: str) -> None:
        self._logs.pop(impulse, None)

    def clear(self) -> None:
        self._logs.clear()


def _shed(keep: int = 0) -> None:
    while len(_by_age) > keep:
        with suppress(KeyError):
            (_, impulse), owner = _by_age.popitem(last=False)
            if logs := owner():
                logs.drop(impulse)


fs.spare.append(_shed)
os.register_at_fork(after_in_child=_shed)
