"""`store.arun`."""

from collections.abc import Callable
from typing import Any

from castore.runs.handlers import Handler
from castore.runs.lifecycle import outcomes, starting
from castore.runs.lifecycle.attempts import aexecute, run_now
from castore.runs.lifecycle.staging import Request
from castore.runs.lifecycle.starting import Finished
from castore.runs.replay import scopes
from castore.system.offloading import in_default_pool, offload
from castore.threads.claims import Lease


async def arun(handler: Handler[..., Any], ask: Callable[[], Request]) -> Any:
    if not handler._is_async:
        return await in_default_pool(lambda: run_now(ask()))
    return await arun_now(await offload(ask))


async def arun_now(request: Request) -> Any:
    """As `run_now`, for an async handler."""
    import asyncio

    from castore.system.admission import Admission
    from castore.system.offloading import offload, to_the_end

    root, name, lease = request.root, request.thread, Lease(request.root, request.thread)
    async with Admission(exempt=scopes.position.get() is not None):  # its parent holds a place
        try:
            started = await offload(starting.start_now, request, lease)
            if isinstance(started, Finished):
                result = started.result
            else:
                result = await aexecute(started, request.handler)
        except (asyncio.CancelledError, KeyboardInterrupt):
            await to_the_end(outcomes.hand_back, root, name, lease)
            raise
        finally:
            lease.release()
    return await offload(request.handler._result, root, name, result)
