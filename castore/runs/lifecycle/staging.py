"""Putting work on a thread: its handler's path, its arguments and its policy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from castore.errors import Conflict, Unstorable, UsageError
from castore.runs import policy
from castore.runs.handlers import FALLBACK, Arguments, Handler, as_handler
from castore.runs.options import Options, Target
from castore.runs.policy import Retry
from castore.schema import records as r
from castore.schema import status
from castore.storage import access, bell, layout
from castore.storage.content.packing import Encoded
from castore.storage.content.reading import Reader
from castore.storage.log.commit import Unborn, commit
from castore.storage.log.manifest import Draft, Log
from castore.storage.root import Root
from castore.storage.tree import counter
from castore.system import clock, shelter
from castore.text import command, is_utf8
from castore.values import decoding


class Prepared:
    """A `stage` record and its encoded arguments, for a thread that is made unless it is there."""

    def __init__(
        self,
        root: Root,
        thread: str,
        job: r.Stage,
        encoded: Mapping[str, Encoded],
        delay_s: float | None = None,
        at_s: float | None = None,
        hold: bool = False,
    ) -> None:
        self.root, self.thread, self.job, self.encoded = root, thread, job, encoded
        self._delay_s, self._at_s, self._hold = delay_s, at_s, hold

    def _commit(self, log: Log, seq: int | None = None, job: int = 0) -> r.Stage | None:
        """Stage this, if `job` is still the thread's latest. A new thread has its own number."""

        def decide(log: Log) -> r.Stage | None:
            if log.state.job != job:
                return None
            record = replace(self.job, seq=log.header.seq if seq is None else seq)
            if self._hold:
                return status.mark(record, log.state, "stage on hold")
            due = self._at_s if self._delay_s is None else clock.now() + self._delay_s
            return status.mark(record, log.state, "stage", due)

        return commit(self.root, log, decide, lambda packer: packer.pack_all(self.encoded, None))

    def create(self, then: Callable[[Draft], object] | None = None) -> None:
        """Raises Moved if the thread is there already."""
        in_order = self.job.lane is not None
        self._commit(Unborn(self.root, self.thread, then=then, staged=True, in_order=in_order))

    def is_new_to(self, log: Log) -> bool:
        """Whether an existing thread lacks this work."""
        return False

    def add_to(self, log: Log) -> None:
        """Stage on an existing thread, unless this work is on it already."""
        while True:
            job = log.refresh().job
            if not self.is_new_to(log):
                return
            if self._commit(log, counter.next_seq(self.root), job):
                return

    def stage(self) -> None:
        if self.job.lane is None:
            self._stage()
        elif access.using(self.root, self.thread, lambda log: not log or self.is_new_to(log)):
            shelter.call(self._stage_in_lane, self.job.lane)

    def _stage(self) -> bool:
        access.using(self.root, self.thread, lambda log: self.add_to(log) if log else self.create())
        return bell.ring(self.root, layout.impulse_of(self.thread))

    def _stage_in_lane(self, lane: str) -> None:
        """One at a time, so that a lane's entries appear, and are rung, in their order.

        The lock's file names the entry until it is rung. If its stager dies, the next one rings it.
        """
        root, impulse = self.root, layout.impulse_of(self.thread)
        with root.explained(), root.open_lock(layout.lane_lock(lane)) as lock:
            try:
                lock.lock()
                shelter.check_wanted()
                lock.drop_cache()
                unrung = lock.read(0, 2**20).decode(errors="replace").split()
                unrung = [each for each in unrung if not bell.ring(root, each)]
                lock.write(0, "".join(f"{each}\n" for each in [*unrung, impulse]).encode())
                if self._stage() and not unrung:
                    lock.truncate(0)
            finally:
                lock.unlock()


class Request(Prepared):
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
        options: Options | None = None,
        parent: tuple[str, str] | None = None,
        is_staged: bool = False,
    ) -> None:
        self.handler, self.arguments, self._is_staged = handler, arguments, is_staged
        self.options = options = options or Options(handler)
        rules = policy.resolve(retry or handler.retry, root.config)
        job = r.Stage(0, rules, arguments.params, lane, list(after), path=handler.path)
        job.parent, job.parent_id = parent or (None, "")
        # A handler's own timeout and limit are not stored: they go with the code.
        job.priority, job.detached = options.priority, options.detached
        job.timeout, job.limit, job.labels = options.timeout_s, options.quota, options.labels
        super().__init__(root, thread, job, arguments.encode(), options.delay_s, options.at_s, hold)
        layout.impulse_of(thread)
        for name in (*after, *([] if lane is None else [lane])):
            layout.impulse_of(name)
            if not is_utf8(name):
                raise UsageError(f"{name!r} is not valid text", hint="use another name")
        if thread in after or handler.path == FALLBACK:
            what = "wait for itself" if thread in after else "be staged for the fallback handler"
            raise UsageError(f"thread {thread!r} can't {what}", hint="it would never start")

    @classmethod
    def of(
        cls,
        root: Root,
        target: Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        thread: str,
        **how: Any,
    ) -> "Request":
        options = Options.of(target)
        return cls(root, thread, *bind(options.target, args, kwargs), options=options, **how)

    @classmethod
    def to_run(
        cls, root: Root, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any], thread: str
    ) -> "Request":
        """For an attempt here and now, which needs the handler's code."""
        options = Options.of(target)
        if options.delay_s is not None or options.at_s is not None:
            raise UsageError(
                "`delay` and `at` are for work that starts later", hint="use store.stage"
            )
        as_handler(options.target)
        return cls.of(root, options, args, kwargs, thread)

    def is_new_to(self, log: Log) -> bool:
        """Whether an existing thread lacks this work; raises if it holds other work."""
        state, handler = log.state, self.handler
        if self._is_staged:
            return False
        takes_turns = handler._takes_turns or (state.shape, state.path) == ("graph", handler.path)
        if state.shape == "plain" or (state.shape == "graph" and not takes_turns):
            raise self._taken(f"is a {state.shape} thread")
        if not state.job:
            return True
        if state.path != handler.path:
            raise self._taken(f"is a run of {state.path!r}")
        try:
            if self.job.parent_id or handler._same(
                self.arguments, recorded_arguments(self.root, log, state.first_job)
            ):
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


def bind(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Handler[..., Any], Arguments]:
    if isinstance(target, str):
        return Handler(target, lambda *args, **kwargs: None), Arguments.of(args, kwargs, [])
    handler = as_handler(target)
    return handler, handler._bind(args, kwargs)


def recorded_arguments(root: Root, log: Log, at: int = 0) -> Arguments:
    job, reader = log.get(at or log.state.job, r.Stage), Reader(log, root.values)
    values = {key: decoding.load(reader, reader.locate(job, key)) for key in job.values}
    return Arguments(values, job.params)
