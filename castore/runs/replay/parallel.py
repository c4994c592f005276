"""`castore.map`: branches that keep their own results, whatever order they finish in."""

import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, overload

from castore.runs.replay import calls, scopes, steps
from castore.runs.replay.run import Parked
from castore.runs.replay.scopes import Caught, Scope
from castore.storage import config
from castore.text import shorten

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
    fan = _Fan(function, list(items))
    workers = min(config.positive(workers, "workers"), len(fan.items))
    return _in_tasks(fan, workers) if steps.is_async(function) else _in_threads(fan, workers)


class _Fan:
    def __init__(self, function: Callable[[Any], Any], items: list[Any]) -> None:
        self.function, self.items = function, items
        self.results: list[Any] = [None] * len(items)
        self.errors: dict[int, BaseException] = {}
        self.todo = iter(range(len(items)))
        self.stopped = False
        self.caught: list[Caught] = []
        self.parent = parent = scopes.recording_scope("map")
        if parent:
            name = steps.name_of(function)
            self.slot, self.moment = parent.enter(
                name, lambda: calls.fingerprint(parent, items, "map's items")[0], mark="*"
            )
            if parent.unconfirmed and parent.run.lease:
                parent.confirm(self.slot, name)

    def indexes(self) -> Iterator[int]:
        for index in self.todo:
            if self.stopped or (self.parent and self.parent.run.fatal):
                return
            yield index

    @contextmanager
    def branch(self, index: int) -> Iterator[None]:
        scope = self.parent and Scope(self.parent.run, f"{self.slot}/{index}/")
        try:
            with scopes.at(scope) if scope else nullcontext():
                yield
                if scope and scope.parked:
                    raise Parked
            if scope:
                scope.record_caught()
        except (Exception, Parked) as error:
            self.errors[index] = error
            if scope and scope.parked:
                self.errors[index] = Parked()
                scope.record_caught()
            elif scope:
                self.caught += [Caught(self.moment, each.record) for each in scope.caught]
        except BaseException:
            self.stopped = True
            raise

    def finish(self) -> list[Any]:
        if self.parent:
            if self.parent.run.fatal:
                raise self.parent.run.fatal
            if any(isinstance(error, Parked) for error in self.errors.values()):
                raise self.parent.park(self.moment.caller)
            with self.parent.run.mutex:
                self.parent.caught += self.caught
        if self.errors:
            failed = sorted(self.errors)
            first = ", ".join(f"[{i}] {shorten(repr(self.items[i]), 60)}" for i in failed[:3])
            note = f"{len(failed):,} of the map's {len(self.items):,} items failed: {first}"
            self.errors[failed[0]].add_note(note + ", …" * (len(failed) > 3))
            raise self.errors[failed[0]]
        return self.results


def _in_threads(fan: _Fan, workers: int) -> list[Any]:
    def work() -> None:
        for index in fan.indexes():
            with fan.branch(index):
                fan.results[index] = fan.function(fan.items[index])

    if workers <= 1:
        work()
        return fan.finish()
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(workers, "castore-map") as pool:
        try:
            for future in [
                pool.submit(contextvars.copy_context().run, work) for _ in range(workers)
            ]:
                future.result()
        finally:
            fan.stopped = True  # on Ctrl-C, finish the items in flight and start no more
    return fan.finish()


async def _in_tasks(fan: _Fan, workers: int) -> list[Any]:
    import asyncio

    async def work() -> None:
        for index in fan.indexes():
            with fan.branch(index):
                fan.results[index] = await fan.function(fan.items[index])

    await asyncio.gather(*(work() for _ in range(workers)))
    return fan.finish()
