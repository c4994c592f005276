"""Recording what a step changes in its arguments, and putting it back.

Steps that are under way together may share an argument. A change is surely one step's own only if
it was made all at once, after that step's last await, with no other change outstanding.
"""

import time
import types
import warnings
from collections.abc import Awaitable, Callable, Generator, Iterator
from functools import partial
from typing import Any

from blake3 import blake3

from castore.errors import Diverged, Unstorable
from castore.runs.replay import position
from castore.runs.replay.run import Run
from castore.schema import records as r
from castore.storage.content.packing import Encoded
from castore.text import command, quoted, storable
from castore.values import decoding, equality, mutation

KEY = "changes"

_QUICK_S = 0.005  # arguments that take longer to look at are not looked at for every await


def digest_of(encoded: Encoded) -> str:
    whole = blake3()
    for segment in encoded.segments():
        whole.update(segment)
    return whole.hexdigest()


class Changes:
    """Those of one call."""

    def __init__(self, run: Run, arguments: dict[str, Any]) -> None:
        self._run = run
        self.arguments = {k: v for k, v in arguments.items() if type(v) not in equality.ATOMS}
        self.encoded: dict[str, Encoded] = {}
        self._watch: mutation.Watch | None = None
        self._is_clean = False  # whether nothing had changed when the step last went on
        self._is_quick = True
        self._met_changes = False  # of another step's, when it began
        self._loop: object = None

    def watch(self) -> None:
        if self.arguments:
            self._loop = position.running_loop()
            oldest = next(self._sharers(), None)
            self._met_changes = bool(oldest and not (self._loop and oldest[1]._is_unchanged()))
            self._watch = mutation.Watch(self.arguments)

    def _is_unchanged(self) -> bool:
        started = time.thread_time()
        try:
            return self._is_quick and self._watch is not None and self._watch.changes() is None
        except Unstorable:
            return False
        finally:
            self._is_quick &= time.thread_time() - started < _QUICK_S

    def _sharers(self) -> Iterator[tuple[str, "Changes"]]:
        ours = set(map(id, self.arguments.values()))
        for slot, call in list(self._run.in_flight.items()):
            other = call.changes
            if other is not self and other._watch and ours & set(map(id, other.arguments.values())):
                yield slot, other

    @types.coroutine
    def during(self, awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """Await an async step's work, and look at its arguments each time that it goes on."""
        steps: Any = awaitable.__await__() if hasattr(awaitable, "__await__") else awaitable
        resume, given = steps.send, None
        while True:
            self._is_clean = len(self._run.in_flight) > 1 and self._is_unchanged()
            try:
                awaited = resume(given)
            except StopIteration as stop:
                return stop.value
            try:
                resume, given = steps.send, (yield awaited)
            except BaseException as error:
                resume, given = steps.throw, error

    def collect(self, record: r.Step) -> None:
        """Once the work is over. A change that can't be put back is noted in the record."""
        watch, self._watch = self._watch, None
        try:
            if watch is None or (encoded := watch.changes()) is None:
                return
            self._require_own()
        except Unstorable as error:
            record.unrepeatable = storable(error.message)
            what = f"thread {self._run.name!r} can't be resumed past {record.slot!r}: {error}"
            warnings.warn(what, RuntimeWarning, stacklevel=4)
            return
        self.encoded = {KEY: encoded}
        self._note(partial(digest_of, encoded))

    def _require_own(self) -> None:
        for slot, other in self._sharers():
            if self._met_changes or not self._is_clean or other._loop is not self._loop:
                raise Unstorable(
                    f"an argument that {slot!r} also had was changed, by one of the two",
                    hint="return the change as the step's result, and make it in the handler",
                )
            other._watch = mutation.Watch(other.arguments)

    def put_back(self, record: r.Step) -> None:
        run, slot = self._run, record.slot
        if record.unrepeatable:
            raise self._refusal(slot, record.unrepeatable)
        if KEY not in record.values:
            return
        digest = run.digest_of(slot, KEY)
        if not self._has_happened(digest):
            try:
                mutation.put_back(self.arguments, run.load(lambda: run.recorded[slot], KEY))
            except Diverged as error:
                raise run.diverged(
                    f"can't replay {slot!r}: {error.message}", slot, error.hint
                ) from None
        self._note(lambda: digest)

    def repeat(self, encoded: Encoded) -> None:
        """Make the changes that the same call made in another run."""
        self._watch, self.encoded = None, {KEY: encoded}
        mutation.put_back(self.arguments, decoding.decode(encoded))
        self._note(partial(digest_of, encoded))

    def _has_happened(self, digest: str) -> bool:
        """The change may have been the handler's own, made while an async step was under way."""
        try:
            again = self._watch and self._watch.changes()
        except Unstorable:
            return False
        return bool(again and digest_of(again) == digest)

    def _note(self, digest: Callable[[], str]) -> None:
        for name, value in self.arguments.items():
            self._run.known.note(value, lambda: f"{digest()}/{name}")  # noqa: B023 - called at once

    def _refusal(self, slot: str, why: str) -> Exception:
        again = command("retry", self._run.name, f"--step {quoted(slot)}")
        hint = f"have the step return what it changes; `{again}` runs it again"
        return self._run.diverged(f"can't be resumed past {slot!r}: {why}", slot, hint)
