"""One attempt at a run: claim it, replay and continue its handler, record the outcome."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from castore.errors import Busy, Diverged, Error, UsageError, Waiting
from castore.runs.handlers import Arguments, Handler
from castore.runs.lifecycle import outcomes, resolutions, staging
from castore.runs.lifecycle.staging import Request
from castore.runs.replay import scopes
from castore.runs.replay.run import Parked, Run
from castore.runs.replay.scopes import Scope
from castore.schema import records as r
from castore.schema.records import State
from castore.storage import access
from castore.storage.log.manifest import Draft, Log
from castore.storage.root import Root
from castore.system import clock, host
from castore.threads import claims
from castore.threads.claims import Lease
from castore.values import resources

AnyHandler = Handler[..., Any]


class Finished(NamedTuple):
    result: Any


def is_due(state: State, now: float) -> bool:
    """Whether a beat may start the thread, as far as its own records say."""
    if not state.job:
        return False
    if state.status in ("pending", "unresolved"):
        return state.due is None or state.due <= now
    return state.status in ("failed", "waiting") and state.due is not None and state.due <= now


def is_ready(handler: AnyHandler, arguments: Arguments) -> bool:
    ready = handler.ready(*arguments.args, **arguments.kwargs) if handler.ready else True
    if inspect.iscoroutine(ready):
        import asyncio

        ready = asyncio.run(ready)
    return bool(ready)


@contextmanager
def leased(root: Root, log: Log) -> Iterator[Lease]:
    """The claim, which is kept if the block succeeds."""
    with log.exclusive:
        lease = Lease(root, log)
    try:
        yield lease
    except BaseException:
        lease.release()
        raise


def _attempt(state: State) -> r.Attempt:
    return r.Attempt(state.attempt + 1, host.worker(), status="running")


def start_now(request: Request) -> Run | Finished:
    """Begin an attempt for `store.run`, which does not wait for a backoff, a lane or a hold."""
    root, name = request.root, request.thread

    def finished(log: Log | None) -> Finished | None:
        if log is None or request.is_new_to(log):
            return None
        if log.state.status in r.FINISHED:
            return Finished(outcomes.recorded_result(root, log))
        if log.state.status == "waiting" and log.state.asked and not is_due(log.state, clock.now()):
            raise outcomes.waiting(root, log)
        return None

    if done := access.using(root, name, finished):
        return done
    if not is_ready(request.handler, request.arguments):
        request.stage()
        raise Waiting(
            f"thread {name!r} is staged, but its handler's `ready` check says not yet",
            hint="run it again, or leave it to a beat",
        )
    return access.using(root, name, lambda log: _resume(request, log) if log else _first(request))


def _first(request: Request) -> Run | Finished:
    """The thread is claimed before it can be seen, so that no beat takes it first."""
    leases: list[Lease] = []

    def claim(draft: Draft) -> None:
        leases.append(Lease(request.root, draft))
        draft.append(_attempt(draft.state))

    try:
        log, made = request.create(claim)
    except BaseException:
        for lease in leases:
            lease.release()
        raise
    return Run(request.root, log, leases[0]) if made else _resume(request, log)


def _resume(request: Request, log: Log) -> Run | Finished:
    root = request.root
    with leased(root, log) as lease:
        request.add_to(log)
        resolutions.take(root, log)
        outcomes.record_death(root, log)
        if log.state.unsettled:
            raise outcomes.held(root, log)
        if log.state.status in ("stalled", "held"):
            retried = r.Retried(by=host.operator(), why="run again", status="pending")
            access.commit(root, log, lambda state: None if state.outcome else retried)
        if access.commit(root, log, lambda s: None if s.status in r.FINISHED else _attempt(s)):
            return Run(root, log, lease)
        lease.release()
        return Finished(outcomes.recorded_result(root, log))


def start_due(root: Root, log: Log, incarnation: str, attempt: int, due_by: float) -> Run | None:
    """Begin the attempt after `attempt` for a beat, unless another worker has got there first."""

    def still_due(state: State) -> bool:
        same = (log.header.id, state.attempt) == (incarnation, attempt)
        return same and not state.unsettled and is_due(state, due_by)

    try:
        with leased(root, log) as lease:
            resolutions.take(root, log)
            if access.commit(root, log, lambda s: _attempt(s) if still_due(s) else None):
                return Run(root, log, lease)
            outcomes.hold_unsettled(root, log, "its worker stopped inside it")
            lease.release()
    except Busy:
        pass
    return None


@contextmanager
def _inside(run: Run) -> Iterator[tuple[Scope, resources.Holder]]:
    """The context that a handler runs in. The claim is released at its end."""
    holder = resources.Holder()
    tokens = (
        resources.holder.set(holder),
        claims.held.set((*claims.held.get(), *filter(None, [run.lease]))),
    )
    try:
        with scopes.running(run) as scope:
            yield scope, holder
    finally:
        resources.holder.reset(tokens[0])
        claims.held.reset(tokens[1])
        if run.lease:
            run.lease.release()


def _arguments(run: Run) -> Arguments:
    return access.existing(
        run.root, run.name, lambda log: staging.recorded_arguments(run.root, log)
    )


def execute(run: Run, handler: AnyHandler, failure: Exception | None = None) -> Any:
    """Run the handler to its outcome. With `failure`, record that in its place."""
    if handler._is_async and not failure:
        import asyncio

        return asyncio.run(aexecute(run, handler))
    with _inside(run) as (scope, holder):
        result, error = None, None
        try:
            try:
                if failure:
                    raise failure
                result = handler._invoke(scope, _arguments(run))
            finally:
                holder.close()
        except BaseException as raised:
            error = raised
        return _conclude(scope, result, error)


async def aexecute(run: Run, handler: AnyHandler) -> Any:
    import asyncio

    with _inside(run) as (scope, holder):
        result, error = None, None
        try:
            try:
                result = await handler._invoke(scope, await asyncio.to_thread(_arguments, run))
            finally:
                # Steps that a failure or a gate left running in other tasks get to finish.
                run.closed = True
                while run.in_flight and not isinstance(sys.exception(), asyncio.CancelledError):
                    await asyncio.sleep(0.005)
                await holder.aclose()
        except BaseException as raised:
            error = raised
        return await asyncio.to_thread(_conclude, scope, result, error)


def _conclude(scope: Scope, result: Any, error: BaseException | None) -> Any:
    if scope.run.lease:
        return outcomes.conclude(scope, result, error)
    return _rehearsed(scope.run, error)


def require_no_loop(handler: AnyHandler) -> None:
    """Checked before an attempt begins, so that the mistake costs none."""
    if handler._is_async:
        import asyncio

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return
        raise UsageError(
            f"{handler.path!r} is async, and an event loop is running in this thread",
            hint="use `await store.arun(...)`, or call this from another thread",
        )


def _rehearsed(run: Run, error: BaseException | None) -> Any:
    if run.fatal:
        raise run.fatal
    run.check_names()
    if error and not isinstance(error, Parked) and not run.waiting and not run.paused:
        if run.unused():
            raise Diverged(f"thread {run.name!r} now fails in its replay with {error!r}")
    elif not run.paused:
        run.check_all_used()
    return not run.unused()


def rehearse(root: Root, name: str, handler: AnyHandler) -> bool:
    """Replay a run against this code, running no step and writing nothing.

    Raises Diverged. Returns false if the code reached new work before the last recorded step,
    so that the rest could not be checked.
    """
    run = access.existing(root, name, lambda log: Run(root, log, None))
    try:
        arguments = _arguments(run)
        handler._bind(arguments.args, arguments.kwargs)
        return bool(execute(run, handler))
    except Diverged:
        raise
    except Error as error:
        raise Diverged(error.message, hint=error.hint) from error
