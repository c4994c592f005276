"""What a beat hands to an executor: one attempt at one entry, in any process on any host."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple, TypeVar

from castore.errors import Conflict
from castore.heartbeat.app import App
from castore.runs.lifecycle import attempts, staging, starting
from castore.runs.replay import interruptions
from castore.runs.replay.run import Run, pausing
from castore.storage import access
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.threads.claims import Lease

T = TypeVar("T")

BLOCKED, SKIPPED = "blocked", "skipped"


class Ticket(NamedTuple):
    """An entry as the beat saw it. If it has moved on since, the ticket is void."""

    name: str
    id: str
    path: str
    attempt: int
    due_by: float


def attempt(root: Root, app: App, ticket: Ticket) -> str:
    """Returns the status that the attempt left, or that it was blocked or skipped."""
    handler = app.find(ticket.path)
    if handler is None or pausing.is_set():
        return SKIPPED
    attempts.require_no_loop(handler)
    failure = None
    if handler.ready:
        try:
            if not _is_ready(root, handler, ticket):
                return BLOCKED
        except Exception as error:
            failure = error

    def work(lease: Lease) -> str:
        def start(log: Log | None) -> Run | None:
            if log is None:
                return None
            return starting.start_due(root, log, lease, ticket.id, ticket.attempt, ticket.due_by)

        run = access.using(root, ticket.name, start)
        if run is None:
            return SKIPPED
        try:
            attempts.execute(run, handler, failure)
        except BaseException as error:  # it is on the entry now, unless it could not be written
            if error is run.interruption or interruptions.is_interruption(error):
                raise
            if run.state.status == "running" and not isinstance(run.fatal or error, Conflict):
                raise run.fatal or error from None
        return run.state.status

    return attempts.claimed(root, ticket.name, work)


def _is_ready(root: Root, handler: attempts.AnyHandler, ticket: Ticket) -> bool:
    arguments = access.existing(
        root, ticket.name, lambda log: staging.recorded_arguments(root, log)
    )
    return starting.is_ready(handler, arguments)


class Inline(Executor):
    """Runs each task as it is submitted."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        future: Future[T] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
