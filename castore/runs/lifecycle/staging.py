"""Putting work on a thread: its handler's path, its arguments and its policy."""

from collections.abc import Callable, Sequence
from typing import Any

from castore.errors import Conflict, Unstorable, UsageError
from castore.runs import policy
from castore.runs.handlers import FALLBACK, Arguments, Handler
from castore.runs.policy import Retry
from castore.schema import records as r
from castore.schema import status
from castore.storage import access, layout
from castore.storage.content.reading import Reader
from castore.storage.log.commit import Unborn, commit
from castore.storage.log.manifest import Draft, Log
from castore.storage.root import Root
from castore.storage.tree import counter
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

    def _commit(self, log: Log, seq: int | None = None, job: int = 0) -> r.Stage | None:
        """Stage this, if `job` is still the thread's latest. A new thread has its own number."""

        def decide(log: Log) -> r.Stage | None:
            if log.state.job != job:
                return None
            number = log.header.seq if seq is None else seq
            record = r.Stage(number, self._policy, self.arguments.params, self._lane, self._after)
            record.path = self.handler.path
            return status.mark(record, log.state, "stage on hold" if self._hold else "stage")

        return commit(self.root, log, decide, lambda packer: packer.pack_all(self._encoded, None))

    def create(self, then: Callable[[Draft], object] | None = None) -> None:
        """Raises Moved if the thread is there already."""
        in_order = self._lane is not None
        self._commit(Unborn(self.root, self.thread, then=then, staged=True, in_order=in_order))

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
            if self._commit(log, counter.next_seq(self.root), job):
                return

    def stage(self) -> None:
        access.using(self.root, self.thread, lambda log: self.add_to(log) if log else self.create())
        self.root.ring()


def recorded_arguments(root: Root, log: Log) -> Arguments:
    job, reader = log.get(log.state.job, r.Stage), Reader(log, root.values)
    values = {key: decoding.load(reader, reader.locate(job, key)) for key in job.values}
    return Arguments(values, job.params)
