"""Recording what a step changes in its arguments, and putting it back."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from blake3 import blake3

from castore.errors import Diverged, Unstorable
from castore.runs.replay import position
from castore.runs.replay.run import Run
from castore.schema import records as r
from castore.storage.content.packing import Encoded
from castore.text import command, quoted, storable
from castore.values import equality, mutation

KEY = "changes"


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
        self._loop = position.running_loop() if self.arguments else None

    def watch(self) -> None:
        if self.arguments:
            self._watch = mutation.Watch(self.arguments)

    def collect(self, record: r.Step) -> None:
        """Once the work is over. A change that can't be put back is noted in the record."""
        watch, self._watch = self._watch, None
        try:
            if watch is None or (encoded := watch.changes()) is None:
                return
            record.shares = self._share(record.slot)
        except Unstorable as error:
            record.unrepeatable = storable(error.message)
            what = f"thread {self._run.name!r} can't be resumed past {record.slot!r}: {error}"
            warnings.warn(what, RuntimeWarning, stacklevel=4)
            return
        self.encoded = {KEY: encoded}
        self._note(partial(digest_of, encoded))

    def _share(self, slot: str) -> list[str]:
        """The first of several steps to end takes all that they have changed so far."""
        ours = set(map(id, self.arguments.values()))
        others = {
            other: call.changes
            for other, call in list(self._run.in_flight.items())
            if other != slot
            and call.changes._watch
            and ours & set(map(id, call.changes.arguments.values()))
        }
        for other, changes in others.items():
            if not self._loop or changes._loop is not self._loop:
                raise Unstorable(
                    f"the step changed an argument that {other!r} was using in another thread",
                    hint="return the change as the step's result, and make it in the handler",
                )
            changes.watch()
        return list(others)

    def put_back(self, record: r.Step) -> None:
        run, slot = self._run, record.slot
        if record.unrepeatable:
            raise self._refusal(slot, record.unrepeatable)
        if KEY not in record.values:
            return
        if lost := [other for other in record.shares if other not in run.recorded]:
            raise self._refusal(
                slot, f"{lost[0]!r} was changing the same argument, and never ended"
            )
        digest = run.digest_of(slot, KEY)
        if not self._has_happened(digest):
            try:
                mutation.put_back(self.arguments, run.load(lambda: run.recorded[slot], KEY))
            except Diverged as error:
                raise run.diverged(
                    f"can't replay {slot!r}: {error.message}", slot, error.hint
                ) from None
        self._note(lambda: digest)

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
