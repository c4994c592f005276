"""`castore.map`: branches that keep their own results, whatever order they finish in."""

import contextvars
import inspect
from collections.abc import (
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    MappingView,
    Set,
)
from contextlib import suppress
from typing import Any, TypeVar, overload

from castore.errors import Cancelled, Unstorable
from castore.runs.replay import calls, failures, position, scopes, steps
from castore.runs.replay.run import Parked
from castore.runs.replay.scopes import Scope
from castore.schema import records as r
from castore.storage import config
from castore.text import shorten
from castore.values import equality
from castore.values.encoding import Nothing

T = TypeVar("T")
U = TypeVar("U")


@overload
def map(  # type: ignore[overload-overlap]
    function: Callable[[T], Awaitable[U]], items: Iterable[T], *, workers: int = 8
) -> Coroutine[Any, Any, list[U]]: ...
@overload
def map(function: Callable[[T], U], items: Iterable[T], *, workers: int = 8) -> list[U]: ...
def map(function: Callable[[Any], Any], items: Iterable[Any], *, workers: int = 8) -> Any:
    """Call `function` on each item, `workers` at a time, and return the results in order.

    It is a step, or a function that calls steps and gates; if it is async, await the map. Every
    item is tried even if some fail, and then the first item's error is raised.
    """
    fan = _Fan(function, items, config.positive(workers, "workers"))
    if steps.is_async(function):
        return _in_tasks(fan, lambda index: function(fan.items[index]))
    if not fan.items and position.running_loop():
        return Nothing()
    _in_threads(fan)
    # A lambda or a plain decorator shows that it is async only in what it gives.
    return _in_tasks(fan, fan.begun.pop) if fan.begun else fan.finish()


class _Fan:
    def __init__(self, function: Callable[[Any], Any], items: Iterable[Any], workers: int) -> None:
        self.function, self.items = function, list(items)
        self.workers = min(workers, len(self.items))
        self.results: list[Any] = [None] * len(self.items)
        self.errors: dict[int, BaseException] = {}
        self.begun: dict[int, Any] = {}  # awaitables
        self.stopped = False
        self.scopes: dict[int, Scope] = {}  # of the branches that have not ended well
        self.parent = parent = position.recording_scope("map")
        if parent:
            self._enter(parent, items)
        if isinstance(items, Set) and not isinstance(items, MappingView) and not self._is_old():
            with suppress(Unstorable):  # then only its steps' arguments can show a new order
                self.items = equality.in_order(self.items)

    def _enter(self, parent: Scope, items: object) -> None:
        self.caller, name = parent.enter(), steps.name_of(self.function)
        stem = scopes.escaped(name)
        if self.caller is not parent.owner:
            given = items if isinstance(items, set | frozenset) else self.items
            stem = parent.stem(name, calls.digests_of(parent.run, given, "map's items"))
        self.slot = parent.slot(stem, mark="*")
        self.unwinding = not parent.is_cancellable(self.caller)
        parent.go_on(self.caller)
        if parent.unconfirmed and parent.run.lease:
            parent.confirm(self.slot, name)

    def _is_old(self) -> bool:
        """The first release took a set as it came, and its records go on in that order."""
        recorded = list(self.parent.run.recorded.values()) if self.parent else []
        ours = (each for each in recorded if each.slot.startswith(f"{self.slot}/"))
        return any(
            isinstance(each, r.Step) and not (each.code or each.by or each.fetched) for each in ours
        )

    def indexes(self, todo: Iterator[int]) -> Iterator[int]:
        for index in todo:
            run = self.parent and self.parent.run
            if self.stopped or (run and (run.fatal or run.interruption)):
                return
            yield index

    def hand_up(self) -> None:
        """What the branches have left unsettled is now for the map's caller to catch."""
        for scope in self.scopes.values():
            assert self.parent is not None
            if scope.unwinding and not self.unwinding:
                self.parent.cancelled(position.caller())
            for each in scope.failures.open:
                each.caller = position.caller()
                self.parent.failures.add(each)

    def finish(self) -> list[Any]:
        if parent := self.parent:
            if parent.run.fatal:
                raise parent.run.fatal
            if parent.run.is_interrupted():
                raise parent.run.stop()
            if any(isinstance(error, Parked) for error in self.errors.values()):
                raise parent.park(self.caller)
            self.hand_up()
        if not self.errors:
            return self.results
        failed = sorted(self.errors)
        # An item that was cancelled takes the whole map with it.
        cancelled = [index for index in failed if isinstance(self.errors[index], Cancelled)]
        error = self.errors[(cancelled or failed)[0]]
        first = ", ".join(f"[{i}] {shorten(repr(self.items[i]), 60)}" for i in failed[:3])
        note = f"{len(failed):,} of the map's {len(self.items):,} items failed: {first}"
        failures.add_note(error, note + ", …" * (len(failed) > 3))
        self.errors, self.scopes = {}, {}
        try:
            failures.raise_again(error)
        finally:
            del error


class _Branch:
    """One item's work, for a `with` block. Its error is kept for the end of the map."""

    def __init__(self, fan: _Fan, index: int) -> None:
        self._fan, self._index = fan, index
        self._is_awaiting = index in fan.begun  # it has been here before, to make its coroutine

    def __enter__(self) -> None:
        fan, index = self._fan, self._index
        if fan.parent:
            if index not in fan.scopes:
                prefix = f"{fan.slot}/{index}/"
                fan.scopes[index] = Scope(fan.parent.run, prefix, unwinding=fan.unwinding)
            fan.scopes[index].owner = position.caller()
            self._last_call = position.last_call.set(
                fan.scopes[index].prefix + ">" * self._is_awaiting
            )
            self._token = position.current.set(position.Position(fan.scopes[index]))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        fan, index = self._fan, self._index
        if scope := fan.scopes.get(index):
            position.current.reset(self._token)
            position.last_call.reset(self._last_call)
            if error is not None and scope.run.is_interrupted(error):
                fan.stopped = True
                return isinstance(error, Parked)
        if error is not None and not isinstance(error, Exception | Parked):
            fan.stopped = True
            return False
        if scope and scope.parked:
            error = Parked()
        if scope and (error is None or scope.parked) and index not in fan.begun:
            scope.failures.record()
        if error is not None:
            fan.errors[index] = error
            if scope and not scope.parked:
                scope.has_failed = True
        elif scope and index not in fan.begun and scope.unwinding == fan.unwinding:
            del fan.scopes[index]
        return True


def _in_threads(fan: _Fan) -> None:
    todo = iter(range(len(fan.items)))

    def work() -> None:
        for index in fan.indexes(todo):
            with _Branch(fan, index):
                result = fan.results[index] = fan.function(fan.items[index])
                if inspect.isawaitable(result):
                    fan.begun[index] = result

    if fan.workers <= 1:
        work()
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(fan.workers, "castore-map") as pool:
        try:
            for future in [
                pool.submit(contextvars.copy_context().run, work) for _ in range(fan.workers)
            ]:
                future.result()
        except BaseException as error:  # on Ctrl-C, finish the steps in flight and start no more
            fan.stopped = True
            if fan.parent:
                fan.parent.run.is_interrupted(error)
            raise


async def _in_tasks(fan: _Fan, begin: Callable[[int], Awaitable[Any]]) -> list[Any]:
    import asyncio

    todo = iter(sorted(fan.begun) or range(len(fan.items)))

    async def work() -> None:
        for index in fan.indexes(todo):
            with _Branch(fan, index):
                fan.results[index] = await begin(index)

    workers = [asyncio.ensure_future(work()) for _ in range(fan.workers)]
    try:
        await asyncio.gather(*workers)
    except asyncio.CancelledError:
        await asyncio.wait(workers)  # so that what cancelled the map finds all of it at rest
        fan.hand_up()
        raise
    return fan.finish()
