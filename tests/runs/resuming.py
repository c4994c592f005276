"""Running a handler as far as a gate, and on from there as a new process would."""

import inspect

import pytest

import castore
from tests.helpers import reopen


def park(store, function, *args):
    with pytest.raises(castore.Waiting):
        store.run(castore.handler("job")(function), *args, thread="t")
    store.thread("t").answer(None, True)


def resume(store, function, *args):
    return reopen(store).run(castore.handler("job")(function), *args, thread="t")


def both_times(store, function):
    """What a function gives when its steps run, and what it gives when they are replayed."""
    seen = []

    def job():
        seen.append(function())
        castore.ask("go")

    async def ajob():
        seen.append(await function())
        castore.ask("go")

    chosen = ajob if inspect.iscoroutinefunction(function) else job
    park(store, chosen)
    resume(store, chosen)
    return seen
