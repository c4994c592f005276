"""A handle on one thread."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

from castore import units
from castore.checkpoint import Checkpoint, load_state
from castore.errors import NotFound, Stale, UsageError
from castore.runs.lifecycle import outcomes, overrides
from castore.runs.replay.gates import UNSET
from castore.schema import records as r
from castore.storage import access, config, layout
from castore.storage.content.packing import Encoded
from castore.storage.content.reading import Reader
from castore.storage.log.commit import Unborn
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.storage.tree import removal
from castore.text import choices_hint
from castore.threads import checkpoints, claims, files, forks, retention, saving
from castore.threads.claims import Claim
from castore.threads.kind import newest_first
from castore.views import diagnosis
from castore.views.diagnosis import ThreadInfo
from castore.views.questions import Question, open_questions

T = TypeVar("T")
PathLike = str | os.PathLike[str]
Refresh = Callable[[str], Any] | Mapping[str, Callable[[], Any]]


class Thread:
    """A named lineage of checkpoints, from `store.thread`. Its first write makes it."""

    def __init__(self, root: Root, name: str, keep_last: int | None = None) -> None:
        self.name = name
        self._root = root
        self._impulse = layout.impulse_of(name)
        self._keep_last = None if keep_last is None else config.positive(keep_last, "keep_last")
        self._seen = saving.Seen()

    def __repr__(self) -> str:
        return f"<thread {self.name!r} in {self._root.path}>"

    def _existing(self, work: Callable[[Log], T]) -> T:
        return access.existing(self._root, self.name, work)

    def _if_any(self, work: Callable[[Log], T], otherwise: T) -> T:
        return access.using(self._root, self.name, lambda log: work(log) if log else otherwise)

    @property
    def exists(self) -> bool:
        return self._if_any(lambda _: True, False)

    @property
    def status(self) -> r.Status:
        """One of the statuses in the manual; `open` for a thread that has not been written yet."""
        return self._if_any(claims.status_of, "open")

    @property
    def questions(self) -> list[Question]:
        return self._if_any(lambda log: open_questions(self._root, log), [])

    def info(self) -> ThreadInfo:
        return self._existing(lambda log: diagnosis.info(self._root, log))

    def save(
        self,
        state: Mapping[str, Any],
        *,
        pin: str | None = None,
        max_age: Mapping[str, units.Duration | None] | None = None,
    ) -> Checkpoint:
        """Make `state` the latest checkpoint. It is durable on return.

        Raises Conflict if the head has moved since this handle last read or wrote it. `max_age`
        gives keys a life, which stays with them in later saves; None takes it away.
        """
        encoded = saving.encode_state(state)
        return self._save(encoded, pin, saving.read_ages(max_age or {}, encoded))

    def save_files(
        self,
        *paths: PathLike,
        pin: str | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Checkpoint:
        """Save files and folders as one checkpoint. `progress` gets new bytes and the total."""
        tree = files.Tree(paths, skip=self._root.bonds)
        if progress:
            tree.progress = lambda done: progress(done, tree.size_bytes)
        return self._save(tree, pin, {})

    def _save(
        self, encoded: Mapping[str, Encoded], pin: str | None, ages: saving.Ages
    ) -> Checkpoint:
        if pin is not None:
            saving.check_pin(pin)

        def write(log: Log | None) -> tuple[Log, r.Save]:
            log = log or Unborn(self._root, self.name)
            record = saving.save(self._root, log, encoded, self._seen, pin, ages)
            return log.born if isinstance(log, Unborn) else log, record

        log, record = access.using(self._root, self.name, write)
        checkpoint = Checkpoint(self._root, log, record)
        if self._keep_last:
            retention.keep_up(self._root, self.name, log.state, self._keep_last)
        return checkpoint

    def load(
        self,
        at: int | str | None = None,
        keys: Iterable[str] | None = None,
        *,
        refresh: Refresh | None = None,
    ) -> dict[str, Any] | None:
        """The latest state, or None if there is none; or the state `at` an op count or a pin.

        A key past its maximum age raises Stale, unless `refresh` can fetch it: that is a function
        of the key, or a dict of functions by key.
        """
        wanted, seen = checkpoints.key_list(keys), self._seen
        wrote = seen.wrote

        def read(log: Log | None) -> tuple[dict[str, Any] | None, list[str]]:
            if log is None and at is not None:
                raise access.no_such_thread(self._root, self.name)
            record = log and (checkpoints.head(log) if at is None else checkpoints.find(log, at))
            if not log or not record:
                seen.read = saving.NO_HEAD, wrote
                return None, []
            state = load_state(self._root, log, record, wanted)
            if at is None or seen.is_blank:
                plain = at is None and isinstance(record, r.Save)
                seen.read = (log.header.id, record.op) if plain else saving.head_of(log), wrote
            return state, saving.stale_keys(record, state)

        state, stale = access.using(self._root, self.name, read)
        seen.reported.update(stale)
        fetched = self._refreshed(stale, refresh)
        seen.renewed.update(fetched)
        return state and state | fetched

    def _refreshed(self, stale: list[str], refresh: Refresh | None) -> dict[str, Any]:
        if callable(refresh):
            return {key: refresh(key) for key in stale}
        if missing := [key for key in stale if key not in (refresh or {})]:
            raise Stale(
                f"thread {self.name!r} holds values past their maximum age: {missing}",
                hint="pass load(refresh=...) a function that fetches a key, or load other keys",
                keys=missing,
            )
        return {key: refresh[key]() for key in stale} if refresh else {}

    def extract(
        self,
        target: PathLike,
        at: int | str | None = None,
        *,
        overwrite: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> list[str]:
        """Write a checkpoint's files under `target`, and return their names."""

        def write(log: Log) -> list[str]:
            reader = Reader(log)
            entries = checkpoints.entries(log, checkpoints.find(log, at))
            found = {key: reader.locate(*entry) for key, entry in entries.items()}
            total = sum(stored.size for stored in found.values())
            again, started[:] = bool(started), [True]  # a prune can make this start over
            files.extract(
                reader,
                found,
                os.fspath(target),
                overwrite or again,
                lambda n: progress and progress(n, total),
            )
            return list(found)

        started: list[bool] = []
        return self._existing(write)

    def history(self, limit: int | None = None) -> list[Checkpoint]:
        """The checkpoints, newest first."""

        def read(log: Log) -> list[Checkpoint]:
            records = islice(newest_first(log), limit and config.positive(limit, "limit"))
            return [Checkpoint(self._root, log, record) for record in records]

        return self._if_any(read, [])

    def pin(self, name: str, at: int | str | None = None) -> None:
        """Name a checkpoint, by default the latest, and keep it from retention."""
        saving.check_pin(name)
        self._existing(
            lambda log: saving.set_pin(self._root, log, name, checkpoints.find(log, at).op)
        )

    def unpin(self, name: str) -> None:
        def write(log: Log) -> None:
            if name not in log.state.pins:
                hint = choices_hint(str(name), log.state.pins)
                raise NotFound(f"thread {self.name!r} has no pin {name!r}", hint=hint)
            saving.set_pin(self._root, log, name, None)

        self._existing(write)

    def fork(
        self,
        name: str,
        at: int | str | None = None,
        edits: Mapping[str, Any] | None = None,
        label: str = "",
    ) -> "Thread":
        """Start a new thread from a checkpoint of this one. A forked run is held until retried."""
        fork = Thread(self._root, name, self._keep_last)
        self._existing(lambda log: forks.fork(self._root, log, name, at, edits or {}, label or ""))
        return fork

    def claim(self, wait: units.Duration = 0) -> Claim:
        """Be the thread's one holder for a `with` or `async with` block, or raise Busy."""
        return Claim(self._root, self.name, wait)

    def result(self) -> Any:
        """A finished run's result."""

        def read(log: Log) -> Any:
            if log.state.status not in r.FINISHED:
                raise UsageError(
                    f"thread {self.name!r} is {claims.status_of(log)}, so it has no result",
                    hint="wait until its status is done or resolved",
                )
            return outcomes.recorded_result(self._root, log)

        return self._existing(read)

    def answer(self, gate: str | None, value: Any, *, by: str | None = None) -> str:
        """Answer a question by its name or id, or the only one if None. Returns its id."""
        return self._existing(lambda log: overrides.answer(self._root, log, gate, value, by))

    def retry(
        self,
        *,
        step: str | None = None,
        break_claim: bool = False,
        why: str = "",
        by: str | None = None,
    ) -> None:
        """Make the run due now. `step` is run again; `break_claim` ousts a stuck worker."""
        self._existing(
            lambda log: overrides.retry(
                self._root, log, step=step, break_claim=break_claim, by=by, why=why
            )
        )

    def resolve(
        self, value: Any = UNSET, *, step: str | None = None, why: str = "", by: str | None = None
    ) -> None:
        """Force-complete the thread, or just that step, with `value` as its result."""
        self._existing(lambda log: overrides.resolve(self._root, log, value, step, by, why))

    def cancel(self, *, why: str = "", by: str | None = None, unwind: bool = False) -> None:
        """End the run. With `unwind`, Cancelled is raised in it first, so that it can clean up."""
        self._existing(lambda log: overrides.cancel(self._root, log, by, why, unwind=unwind))

    def delete(self) -> bool:
        """Remove the thread and every byte that only it holds. False if there was none."""
        self._seen = saving.Seen()
        return access.retrying(
            self._root, self.name, lambda: removal.delete(self._root, self._impulse)
        )
