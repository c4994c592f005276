"""One attempt at a run: claim it, replay and continue its handler, record the outcome."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from castore.errors import Diverged, Error, UsageError
from castore.runs.handlers import Arguments, Handler
from castore.runs.lifecycle import outcomes, staging, starting
from castore.runs.lifecycle.staging import Request
from castore.runs.lifecycle.starting import Finished
from castore.runs.replay import scopes
from castore.runs.replay.run import Parked, Run
from castore.runs.replay.scopes import Scope
from castore.storage import access
from castore.storage.root import Root
from castore.threads import claims
from castore.threads.claims import Lease
from castore.values import resources

T = TypeVar("T")
AnyHandler = Handler[..., Any]


def claimed(root: Root, name: str, work: Callable[[Lease], T]) -> T:
    """Call `work` with a lease to take, and let it go however that ends."""
    lease = Lease(root, name)
    try:
        try:
            return work(lease)
        except KeyboardInterrupt:
            outcomes.hand_back(root, name, lease)
            raise
        finally:
            lease.release()
    finally:
        lease.drop(None)


def run_now(request: Request) -> Any:
    """One attempt for `store.run`."""

    def attempt(lease: Lease) -> Any:
        started = starting.start_now(request, lease)
        return (
            started.result if isinstance(started, Finished) else execute(started, request.handler)
        )

    require_no_loop(request.handler)
    return request.handler._result(
        request.root, request.thread, claimed(request.root, request.thread, attempt)
    )


@contextmanager
def _inside(run: Run) -> Iterator[tuple[Scope, resources.Holder]]:
    """The context that a handler runs in."""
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

    from castore.system.offloading import offload, to_the_end

    with _inside(run) as (scope, holder):
        result, error = None, None
        try:
            try:
                result = await handler._invoke(scope, await offload(_arguments, run))
            finally:
                # Steps that a failure or a gate left running in other tasks get to finish.
                run.closed = True
                while run.in_flight and not isinstance(sys.exception(), asyncio.CancelledError):
                    await asyncio.sleep(0.005)
                await holder.aclose()
        except BaseException as raised:
            error = raised
        return await to_the_end(_conclude, scope, result, error)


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
