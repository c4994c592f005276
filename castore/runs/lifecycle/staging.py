"""Putting work on a thread: its handler's path, its arguments and its policy."""

from collections.abc import Callable, Sequence
from typing import Any

from castore.errors import Conflict, Unstorable, UsageError
from castore.runs import policy
from castore.runs.handlers import FALLBACK, Arguments, Handler
from castore.runs.policy import Retry
from castore.schema import records as r
from castore.storage import access, layout
from castore.storage.content.packing import Packer
from castore.storage.content.reading import Reader
from castore.storage.log.manifest import Draft, Log
from castore.storage.root import Root
from castore.storage.tree.counter import counter
from castore.text import command, is_utf8
from castore.values import decoding


class Request:
    """Work that a caller asks for. Its arguments are encoded before anything is touched."""

    def __init__(
        self,
        root: Root,
        thread: str,
        handler: Handler[..., Any],
        arguments: Arguments,
        *,
        retry: Retry | None = None,
        lane: str | None = None,
        after: Sequence[str] = (),
        hold: bool = False,
    ) -> None:
        self.root, self.thread, self.handler, self.arguments = root, thread, handler, arguments
        self._encoded = arguments.encode()
        self._policy = policy.resolve(retry or handler.retry, root.config)
        self._lane, self._after, self._hold = lane, list(after), hold
        layout.impulse_of(thread)
        for name in (*after, *([] if lane is None else [lane])):
            layout.impulse_of(name)
            if not is_utf8(name):
                raise UsageError(f"{name!r} is not valid text", hint="use another name")
        if thread in after or handler.path == FALLBACK:
            what = "wait for itself" if thread in after else "be staged for the fallback handler"
            raise UsageError(f"thread {thread!r} can't {what}", hint="it would never start")

    def _record(self, log: Log, seq: int) -> r.Stage:
        with Packer(self.root, log) as packer:
            values = packer.pack_all(self._encoded, None)
        record = r.Stage(seq, self._policy, self.arguments.params, self._lane, self._after)
        record.path, record.values, record.stored = self.handler.path, values, packer.stored
        record.status = "held" if self._hold else "pending"
        return record

    def create(self, then: Callable[[Draft], object] | None = None) -> tuple[Log, bool]:
        def fill(draft: Draft) -> None:
            draft.append(self._record(draft, draft.header.seq))
            if then:
                then(draft)

        return access.create(self.root, self.thread, fill, in_order=self._lane is not None)

    def is_new_to(self, log: Log) -> bool:
        """Whether an existing thread lacks this work; raises if it holds other work."""
        state, handler = log.state, self.handler
        takes_turns = handler._takes_turns or (state.shape, state.path) == ("graph", handler.path)
        if state.shape == "plain" or (state.shape == "graph" and not takes_turns):
            raise self._taken(f"is a {state.shape} thread")
        if not state.job:
            return True
        if state.path != handler.path:
            raise self._taken(f"is a run of {state.path!r}")
        try:
            if handler._same(self.arguments, recorded_arguments(self.root, log)):
                return False
        except (UsageError, Unstorable):
            pass  # the recorded arguments are not of a kind that this handler takes
        if not takes_turns:
            raise self._taken("was started with other arguments")
        if state.status not in (*r.FINISHED, "open"):
            raise Conflict(
                f"thread {self.thread!r} is {state.status}, so it can't take new input yet",
                hint="finish its turn first: run it with None as input, answer it or resolve it",
            )
        return True

    def _taken(self, why: str) -> Conflict:
        return Conflict(
            f"thread {self.thread!r} {why}",
            hint=f"use another thread name; `{command('show', self.thread)}` shows this one",
        )

    def add_to(self, log: Log) -> None:
        """Stage on an existing thread, unless this work is on it already."""
        while True:
            job = log.refresh().job
            if not self.is_new_to(log):
                return
            with counter(self.root) as count:
                seq = count.next_seq()
            record = self._record(log, seq)
            if access.commit(self.root, log, lambda now: record if now.job == job else None):  # noqa: B023
                return

    def stage(self) -> None:
        def place(log: Log | None) -> None:
            log, made = (log, False) if log else self.create()
            if not made:
                self.add_to(log)

        access.using(self.root, self.thread, place)
        self.root.ring()


def recorded_arguments(root: Root, log: Log) -> Arguments:
    job, reader = log.get(log.state.job, r.Stage), Reader(log, root.values)
    values = {key: decoding.load(reader, reader.locate(job, key)) for key in job.values}
    return Arguments(values, job.params)
