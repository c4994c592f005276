"""Beginning an attempt at a run: taking its claim, and recording that it has begun."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from castore.errors import Busy, Waiting
from castore.runs.handlers import Arguments, Handler
from castore.runs.lifecycle import endings, outcomes, overrides, resolutions
from castore.runs.lifecycle.staging import Request
from castore.runs.replay.run import Run
from castore.schema import records as r
from castore.schema import status
from castore.schema.records import State
from castore.storage import access
from castore.storage.log.commit import commit
from castore.storage.log.manifest import Draft, Log
from castore.storage.root import Root
from castore.system import clock, host
from castore.threads import family
from castore.threads.claims import Lease


class Finished(NamedTuple):
    result: Any


def is_due(state: State, now: float) -> bool:
    """Whether a beat may start the thread, as far as its own records say."""
    if not state.job:
        return False
    if state.status in ("pending", "unresolved"):
        return state.due is None or state.due <= now
    return state.status in ("failed", "waiting") and state.due is not None and state.due <= now


def can_go_on(root: Root, log: Log) -> bool:
    """Whether a run that was parked has what it waits for."""
    state = log.state
    return state.status != "waiting" or is_due(state, clock.now()) or family.can_go_on(root, log)


def is_ready(handler: Handler[..., Any], arguments: Arguments) -> bool:
    ready = handler.ready(*arguments.args, **arguments.kwargs) if handler.ready else True
    if inspect.iscoroutine(ready):
        import asyncio

        ready = asyncio.run(ready)
    return bool(ready)


def _attempt(state: State) -> r.Attempt:
    return status.mark(r.Attempt(state.attempt + 1, host.worker()), state, "start")


def _begin(root: Root, log: Log, lease: Lease, wanted: Callable[[Log], bool]) -> Run | None:
    def decide(log: Log) -> r.Attempt | None:
        return _attempt(log.state) if wanted(log) else None

    def landed(written: tuple[r.Header, r.Attempt]) -> None:
        lease.attempt = written[1].number

    return Run(root, log, lease) if commit(root, log, decide, landed=landed) else None


def start_now(request: Request, lease: Lease) -> Run | Finished:
    """Begin an attempt for `store.run`, which does not wait for a backoff, a lane or a hold."""
    root, name = request.root, request.thread

    def finished(log: Log | None) -> Finished | None:
        if log is None or request.is_new_to(log):
            return None
        if log.state.status in r.FINISHED:
            return Finished(endings.recorded_result(root, log))
        is_parked = log.state.status == "waiting" and log.state.asked
        # One that waits for children is replayed, to learn their handlers.
        has_children = is_parked and any(ask.children for ask in family.open_waits(log))
        if is_parked and not has_children and not is_due(log.state, clock.now()):
            raise endings.waiting(root, log)
        return None

    def start(log: Log | None) -> Run | Finished | None:
        if log:
            return _resume(request, lease, log)
        _first(request, lease)
        return None

    if done := access.using(root, name, finished):
        return done
    if not is_ready(request.handler, request.arguments):
        request.stage()
        raise Waiting(
            f"thread {name!r} is staged, but its handler's `ready` check says not yet",
            hint="run it again, or leave it to a beat",
        )
    started = access.using(root, name, start)
    started = started or access.existing(root, name, partial(Run, root, lease=lease))
    if isinstance(started, Run):
        started.waits_in_place = True
    return started


def _first(request: Request, lease: Lease) -> None:
    """The thread is claimed before it can be seen, so that no beat takes it first."""

    def claim(draft: Draft) -> None:
        lease.take_unseen(draft)
        lease.attempt = draft.append(_attempt(draft.state)).number

    request.create(claim)


def _resume(request: Request, lease: Lease, log: Log) -> Run | Finished:
    root = request.root

    def retry(log: Log) -> r.Retried | None:
        if log.state.status not in ("stalled", "held"):
            return None
        return status.mark(r.Retried(by=host.operator(), why="run again"), log.state, "retry")

    lease.take(log)
    request.add_to(log)
    resolutions.take(root, log)
    overrides.follow_parent(root, log)
    outcomes.record_death(root, log)
    if log.state.unsettled:
        raise endings.held(root, log)
    if retry(log):
        commit(root, log, retry)
    run = _begin(root, log, lease, lambda log: status.allows(log.state, "start"))
    return run or Finished(endings.recorded_result(root, log))


def start_due(
    root: Root, log: Log, lease: Lease, incarnation: str, attempt: int, due_by: float
) -> Run | None:
    """Begin the attempt after `attempt` for a beat, unless another worker has got there first."""

    def still_due(log: Log) -> bool:
        same = (log.header.id, log.state.attempt) == (incarnation, attempt)
        return same and not log.state.unsettled and is_due(log.state, due_by)

    try:
        lease.take(log)
    except Busy:
        return None
    resolutions.take(root, log)
    overrides.follow_parent(root, log)
    if not (run := _begin(root, log, lease, still_due)):
        outcomes.hold_unsettled(root, log, "its worker stopped inside it")
    return run
