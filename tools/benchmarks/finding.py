"""Finding threads, and LangGraph's memory beside SqliteStore."""

import random
from contextlib import ExitStack
from functools import partial

import castore
from castore.threads import catalog, listing
from castore.threads.query import Query
from tools.benchmarks.harness import TEXT, benchmark, timed
from tools.benchmarks.scale import unsynced

SIZES = (10_000, 100_000)
DIMS = 384


def each(work, items):
    return timed(lambda: [work(item) for item in items]) / len(items)


def both_sizes(bench, measure):
    """castore among 100,000, against itself among 10,000."""
    return bench.race(
        {"castore": lambda _: measure(SIZES[1]), "10,000": lambda _: measure(SIZES[0])}
    )


@benchmark
def pages(bench):
    def page(store, user):
        assert len(store.threads(labels={"user": user}, order="-updated", limit=30)) == 30

    def labelled(count):
        store = castore.Store(folder / str(count))
        return {"s": each(lambda user: page(store, user), range(50))}

    def newest(recent):
        how = {"order": "-updated", "limit": 30, "recent": recent}
        return timed(lambda: listing.page(root, Query(), lambda log: log.name, **how))

    with bench.folder() as folder:
        for count in SIZES:
            with unsynced():
                store = castore.Store(folder / str(count))
                for n in range(count):
                    store.thread(f"t{n}").label(
                        user=n % (count // 30) if n < count // 30 * 30 else ""
                    )
                page(store, 0)
        results = both_sizes(bench, labelled)
        bench.ratio("A page of one user's 30 threads among 100,000", results, "10,000", target=1.5)
        catalog.refresh(store._root)
        root = castore.Store(store.root)._root
        bench.absolute("The newest 30 of all 100,000, in a new process", newest(False), "s")
        bench.absolute("… from the catalog, as the console has it", newest(True), "s")


def embed(texts):
    import numpy as np

    return [np.random.default_rng(len(text)).random(DIMS).tolist() for text in texts]


def opener(name, stack):
    from langgraph.store.sqlite import SqliteStore

    from castore.langgraph import CastoreStore

    def open(folder, **options):
        if name == "castore":
            return CastoreStore(folder / "castore", **options)
        store = stack.enter_context(SqliteStore.from_conn_string(str(folder / "db"), **options))
        store.setup()
        return store

    return open


def value(n):
    return {"text": TEXT[(start := n * 200 % 400_000) : start + 150 + n % 100], "kind": n % 10}


@benchmark
def memory_store(bench):
    """One user's 500 items. Vectors have another peer, as not every Python loads SQLite's."""
    from langgraph.store.memory import InMemoryStore

    space, items, some = ("users", "ann"), range(500), range(20)

    def measure(name, folder):
        with ExitStack() as stack:
            store = opener(name, stack)(folder)
            return {
                "put": each(lambda n: store.put(space, str(n), value(n)), items),
                "get": each(lambda n: store.get(space, str(n)), items),
                "filter": each(lambda _: store.search(space, filter={"kind": 3}), some),
                "delete": each(lambda n: store.delete(space, str(n)), items),
            }

    def semantic(store):
        with unsynced():
            for n in items:
                store.put(space, str(n), value(n))
        return {"s": each(lambda _: store.search(space, query="tea"), some)}

    results = bench.race({name: partial(measure, name) for name in ("castore", "SqliteStore")})
    for figure, work in {
        "put": "Memory: a put",
        "get": "… a get",
        "filter": "… a filtered search of 500 items",
        "delete": "… a delete",
    }.items():
        bench.ratio(work, results, "SqliteStore", figure)
    index = {"dims": DIMS, "embed": embed}
    results = bench.race(
        {
            "castore": lambda folder: semantic(opener("castore", None)(folder, index=index)),
            "InMemoryStore": lambda _: semantic(InMemoryStore(index=index)),
        }
    )
    bench.ratio(f"… a semantic search of 500 vectors of {DIMS}", results, "InMemoryStore")


@benchmark
def large_memory_store(bench):
    """All in one namespace, which is the hard case."""
    from langgraph.store.base import PutOp

    def gets(name, count):
        with ExitStack() as stack:
            keys = [str(n) for n in random.Random(0).sample(range(count), 2000)]
            stores = [opener(name, stack)(folder / str(count)) for _ in range(20)]
            cold = each(lambda n: stores[n].get(("all",), keys[n]), range(20))
            for n in range(0, count, 5):
                stores[0].get(("all",), str(n))
            return {"cold": cold, "s": each(lambda key: stores[0].get(("all",), key), keys)}

    with bench.folder() as folder:
        for count in SIZES:
            (folder / str(count)).mkdir()
            for name in ("castore", "SqliteStore"):
                with unsynced(), ExitStack() as stack:
                    store = opener(name, stack)(folder / str(count))
                    for start in range(0, count, 2000):
                        numbers = range(start, start + 2000)
                        store.batch([PutOp(("all",), str(n), value(n)) for n in numbers])
        results = bench.race(
            {
                "castore": lambda _: gets("castore", SIZES[1]),
                "10,000": lambda _: gets("castore", SIZES[0]),
                "SqliteStore": lambda _: gets("SqliteStore", SIZES[1]),
            }
        )
    bench.ratio("A get among 100,000 items", results, "10,000", target=1.5)
    bench.ratio("… against SQLite", results, "SqliteStore")
    bench.ratio("… the first get of a process", results, "10,000", "cold")
    bench.ratio("… against SQLite", results, "SqliteStore", "cold")
