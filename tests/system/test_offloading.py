"""Event loops: castore's own pool, and the budget of descriptors."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import castore
from castore.langgraph import CastoreSaver
from tests.helpers import python


def test_disk_work_does_not_wait_for_the_default_pool(store):
    @castore.step
    async def double(n):
        return 2 * n

    async def job():
        return await asyncio.gather(*map(double, range(5)))

    async def main():
        loop, release = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, release.wait)
        try:
            async with asyncio.timeout(30), store.thread("claimed").claim():
                config = {"configurable": {"thread_id": "graph"}}
                assert await CastoreSaver(store).aget_tuple(config) is None
                return await store.arun(job, thread="t")
        finally:
            release.set()

    assert asyncio.run(main()) == [0, 2, 4, 6, 8]


class Odd(BaseException):
    pass


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration, GeneratorExit, Odd])
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_arun_ends_whatever_is_raised(store, kind, error):
    @castore.step
    def fail():
        raise error

    async def ajob():
        fail()

    async def main():
        async with asyncio.timeout(30):
            await store.arun(ajob if kind == "async" else lambda: fail(), thread="t")

    with pytest.raises((error, RuntimeError)):  # a coroutine can't raise StopIteration itself
        asyncio.run(main())
    assert store.thread("t").status == "failed"


def limited(limit, code):
    start = "import asyncio, resource, castore\n"
    start += f"resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))\n"
    Path("limited.py").write_text(start + code)
    return python("limited.py").stdout


def test_two_stores_under_a_limit_of_256():
    code = """
a, b = castore.Store("store"), castore.Store("store")
own = [open(__file__) for _ in range(150)]
for n in range(140):
    a.thread(f"t{n}").save({"n": n})
    assert b.thread(f"t{n}").load() == {"n": n}
print(len(a.threads()))
"""
    assert limited(256, code) == "140\n"


@pytest.mark.slow
def test_a_thousand_runs_at_once_under_a_limit_of_1024():
    code = """
@castore.step
async def rest(n):
    await asyncio.sleep(0.3)
    return n
async def inner(n): return await rest(n)
async def job(n): return await (store.arun(inner, n, thread=f"in{n}") if n % 50 == 0 else rest(n))
async def main():
    return await asyncio.gather(*(store.arun(job, n, thread=f"t{n}") for n in range(1000)))
store = castore.Store("store")
print(asyncio.run(main()) == list(range(1000)))
"""
    assert limited(1024, code) == "True\n"


def test_open_threads_give_way_and_then_the_error_names_the_limit():
    code = """
store, own = castore.Store("store"), []
def fill():
    try:
        while True: own.append(open(__file__))
    except OSError: pass
for n in range(16): store.thread(f"t{n}").save({})
fill()
store.thread("fits").save({})
try:
    for n in range(50):
        fill()
        store.thread(f"more{n}").save({})
except castore.StorageError as error: print(error.hint)
"""
    assert "ulimit -n" in limited(256, code)


def test_runs_that_wait_long_for_descriptors_say_so(store, monkeypatch):
    monkeypatch.setattr("castore.system.descriptors.attempts", lambda: 1)
    monkeypatch.setattr("castore.system.admission._WARN_AFTER_S", 0)

    async def main():
        await asyncio.gather(*(store.arun(asyncio.sleep, 0.2, thread=name) for name in "ab"))

    with pytest.warns(RuntimeWarning, match="ulimit -n"):
        asyncio.run(main())
