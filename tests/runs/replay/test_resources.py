"""A resource is closed in the task and context that opened it, whoever asked for it."""

import contextvars

import pytest

import castore
from tests.helpers import note, notes

current = contextvars.ContextVar("current")


@castore.factory("transaction")
def transaction():
    token = current.set("open")
    yield
    note(current.reset(token) or "closed")


@castore.factory("session")
async def session():
    import anyio

    token = current.set("open")
    async with anyio.create_task_group():
        yield
    note(current.reset(token) or "closed")


@castore.factory("unreachable")
async def unreachable():
    raise ConnectionError("down")


async def use(kind):
    await castore.resource(kind).aget()
    return current.get()


@pytest.mark.parametrize("kind", ["transaction", "session"])
@pytest.mark.parametrize("job", [use, castore.step(use)])
def test_it_closes_where_it_opened(store, kind, job):
    pytest.importorskip("anyio")
    assert store.run(job, kind, thread="t") == "open"
    assert notes() == ["closed"]


def test_a_factorys_error_reaches_the_caller_once(store):
    async def job():
        with pytest.raises(ConnectionError):
            await use("unreachable")
        return "went on"

    assert store.run(job, thread="t") == "went on"
