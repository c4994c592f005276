"""The program and the values behind tests/data/format-1.tar.gz. Neither may change."""

import collections
import dataclasses
import datetime as dt
import decimal
import pathlib
import random
import uuid
from typing import Annotated, TypedDict

import numpy as np

import castore

ran = []


@castore.register(name="frozen.Order")
@dataclasses.dataclass
class Order:
    id: str


def text(lines):
    return [f"line {n} of the log" for n in range(lines)]


VALUES = {
    "json": {"a": [1, 2.5, None, True, "é"]},
    "raw": b"\x00\x01",
    "zstd": "ab" * 2000,
    "blobs": random.Random(0).randbytes(17_000),
    "containers": [
        (1,),
        {2},
        frozenset({3}),
        {4: 5},
        {"$": 1},
        collections.deque([6], 7),
        collections.OrderedDict(a=1),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[]),
    ],
    "numbers": [2**70, float("inf"), 1j, range(3), decimal.Decimal("1.10")],
    "times": [
        dt.date(2026, 1, 2),
        dt.time(3, 4),
        dt.datetime(2026, 1, 2, tzinfo=dt.UTC),
        dt.timedelta(5),
    ],
    "others": [
        uuid.UUID(int=1),
        pathlib.Path("a/b"),
        pathlib.PurePosixPath("c"),
        pathlib.PureWindowsPath("d"),
        "\udcff",
        bytearray(b"e"),
        b"f" * 2000,
        Order("o-1"),
        castore.resource("db", password=castore.secret("PW")),
    ],
}
ARRAY = np.arange(100.0).reshape(10, 10)
HUGE_BYTES = 70 * 2**20


@castore.step
def fetch(n):
    ran.append(f"fetch {n}")
    if n < 0:
        raise KeyError(n)
    return {"n": n}


@castore.step(key="order")
def look_up(order, tags):
    ran.append("look_up")
    return sorted(tags)


@castore.step
async def afetch(n):
    ran.append(f"afetch {n}")
    return n


@castore.step(once=True)
def pay(amount):
    ran.append("pay")
    if amount < 0:
        raise TimeoutError
    return f"paid {amount} with {castore.idempotency_key()}"


def quote():
    ran.append("quote")
    return 100


@castore.handler("frozen/ship")
def ship(order):
    import asyncio

    async def branch(n):
        return await afetch(n)

    async def branches():
        return await asyncio.gather(branch(1), branch(2))

    found = [
        castore.map(fetch, [1, 2], workers=1),
        look_up(order.id, {"b", "a"}),
        asyncio.run(branches()),
    ]
    try:
        fetch(-1)
    except KeyError as error:
        found.append(repr(error))
    price = castore.fresh(quote, max_age="1h").get()
    castore.sleep(0)
    return [*found, castore.ask("first"), castore.ask("approve", {"amount": price}) and pay(price)]


fails = castore.handler("frozen/fails")(lambda: fetch(-1))
unsure = castore.handler("frozen/unsure")(lambda: pay(-1))
quick = castore.handler("frozen/quick")(lambda: fetch(1))


def graph_handler():
    from langgraph.channels import DeltaChannel
    from langgraph.graph import START, StateGraph
    from langgraph.types import interrupt

    import castore.langgraph

    def extend(state, writes):
        return [*state, *(item for write in writes for item in write)]

    class State(TypedDict):
        mode: str
        delta: Annotated[list, DeltaChannel(extend)]

    class Inner(TypedDict):
        mode: str

    inner = StateGraph(Inner).add_node("ask", lambda s: {"mode": s["mode"] and interrupt("which?")})
    builder = StateGraph(State).add_node(
        "first", lambda s: {"delta": [len(s["delta"])], "mode": s["mode"] * 20}
    )
    builder.add_node("sub", inner.add_edge(START, "ask").compile())
    builder.add_edge(START, "first").add_edge("first", "sub")
    return castore.langgraph.handler("frozen/graph", builder.compile())
