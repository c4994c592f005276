"""Where the calling code stands: in which run, which branch of it, and which step."""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from blake3 import blake3
from msgspec import Struct

from castore.errors import Diverged, Fatal, UsageError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Task

    from castore.runs.replay.run import Run
    from castore.runs.replay.scopes import Scope

    Caller = Task[Any] | threading.Thread

active: set["Run"] = set()
os.register_at_fork(after_in_child=active.clear)


class Position(Struct):
    scope: "Scope"
    step: str | None = None  # the slot of the step that is executing
    node: Callable[[], str] | None = None  # inside a graph: tells which of its tasks is calling
    tries: int = 0  # of that step so far, this one included


current: ContextVar[Position | None] = ContextVar("castore_position", default=None)
last_call: ContextVar[str] = ContextVar("castore_last_call")  # the slot of this task's latest
last_answer: ContextVar[int] = ContextVar("castore_last_answer", default=0)  # its op count
parked_until: ContextVar[int] = ContextVar("castore_parked_until", default=0)  # an offset


class at:
    """Stand there for a `with` block. `contextmanager` would change the errors that pass."""

    def __init__(
        self, scope: "Scope", step: str | None = None, node: Callable[[], str] | None = None
    ) -> None:
        self._position = Position(scope, step, node)

    def __enter__(self) -> None:
        self._token = current.set(self._position)

    def __exit__(self, *_: object) -> None:
        current.reset(self._token)


def running_loop() -> "AbstractEventLoop | None":
    asyncio = sys.modules.get("asyncio")
    return asyncio._get_running_loop() if asyncio else None


def caller() -> "Caller":
    """The task that is calling, or else the thread."""
    task = sys.modules["asyncio"].current_task() if running_loop() else None
    return task or threading.current_thread()


def recording_scope(name: str, once: bool = False) -> "Scope | None":
    """Where a call is to be recorded; None if it is a plain call."""
    here = current.get()
    if here and here.node and once:
        raise Fatal(
            f"the `once` step {name!r} was called in a graph's node, which a retry runs again",
            hint="call it from a handler, or guard the effect with castore.idempotency_key()",
        )
    if here and here.step is not None:
        return None
    if here and (here.scope.run in active or here.scope.run.closed):
        return here.scope
    if here or active:
        warnings.warn(
            f"{name!r} was called outside the run that is active in this process, so it is not "
            "recorded; use castore.map in place of a bare thread or process pool",
            RuntimeWarning,
            stacklevel=3,
        )
    return None


def _here(what: str) -> Position:
    here = current.get()
    if here is None:
        raise UsageError(f"{what} was called outside a run", hint="call it through store.run")
    return here


def handler_scope(what: str) -> "Scope":
    here = _here(what)
    if here.step is not None:
        for_a_tool = ', or give the tool metadata={"castore": False}' * ("agent.tool[" in here.step)
        raise here.scope.run.doom(
            Diverged(
                f"{what} was called inside step {here.step!r}, which can't park half way",
                hint=f"call it from the handler, between steps{for_a_tool}",
            )
        )
    return here.scope


def idempotency_key() -> str:
    """A key for the current step that is the same in every attempt, and for no other step."""
    here = _here("idempotency_key()")
    where = (here.step or here.scope.prefix) + (here.node() if here.node else "")
    return blake3(f"{here.scope.run.key}\n{where}".encode()).hexdigest(16)


@dataclass(frozen=True)
class RunInfo:
    """The run that the calling code is part of. `step` is None between steps."""

    thread: str
    path: str
    attempt: int
    step: str | None


def current_run() -> RunInfo:
    """Which run this is. A fallback handler learns here what path it stands in for."""
    here = _here("current_run()")
    run = here.scope.run
    return RunInfo(run.name, run.job.path, run.attempt, here.step)
