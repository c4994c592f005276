"""What tests/data/format-2.tar.gz has beyond `frozen_app`. Neither may change."""

import asyncio
from zoneinfo import ZoneInfo

import numpy as np

import castore
from tests.frozen_app import fetch, ran

LIMIT = castore.Limit("frozen", concurrency=2, rate="1000/s")
WEIGHTS = (np.arange(2**20, dtype="float32") % 7).reshape(1024, 1024)
MANY = {f"w{n}": np.full(5000, n, dtype="float32") for n in range(400)}


def table():
    import pandas as pd

    when = pd.date_range("2026-01-01", periods=2, tz=ZoneInfo("Europe/Berlin"), unit="ns")
    return pd.DataFrame({"n": [1, 2], "when": when})


@castore.step(cache=True, version="1", timeout="1h", limit=LIMIT)
def square(n):
    ran.append(f"square {n}")
    castore.emit(f"squaring {n}")
    return n * n


@castore.step
def grow(rows):
    ran.append("grow")
    rows.append(len(rows))


@castore.step
def refuse():
    ran.append("refuse")
    raise ValueError("outer") from KeyError("inner")


@castore.step
async def slow(name, seconds):
    ran.append(f"slow {name}")
    await asyncio.sleep(seconds)
    return name


@castore.handler("frozen/child")
def child(n):
    if n < 0:
        raise castore.Abort("no")
    return square(n)


@castore.handler("frozen/parent")
async def parent(seen):
    """Its second round parks at "last", with a record of each kind behind it."""
    if not seen:
        castore.restart([castore.receive("note")])
    rows, ended = [0], []
    grow(rows)
    try:
        refuse()
    except ValueError as error:
        cause = repr(error.__cause__)
    for each in asyncio.as_completed([slow("late", 0.05), slow("early", 0)]):
        ended.append(await each)
    try:
        await asyncio.wait_for(slow("never", 60), 0.01)
    except TimeoutError:
        ended.append("timed out")
    chosen = castore.options(child, priority=1, timeout="1h", limit=LIMIT, labels={"of": "parent"})
    children = [castore.spawn(chosen, n) for n in (3, 3, -1)]
    results = list(map(repr, castore.gather(children, return_exceptions=True)))
    found = [seen, rows, cause, ended, results, castore.map(fetch, {2, 1}), castore.patched("new")]
    castore.emit("parking")
    return [*found, castore.receive("note"), castore.receive("last")]


@castore.handler("frozen/saga")
def saga():
    try:
        castore.ask("confirm")
    finally:
        fetch(9)


def chat_handler():
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import interrupt

    import castore.langgraph

    def reply(state, config):
        said = state["messages"][-1].content
        more = interrupt("sure?") if said == "ask" else ""
        return {"messages": [("ai", f"{said} {config['configurable'].get('tone')} {more}".strip())]}

    graph = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile()
    return castore.langgraph.handler("frozen/chat", graph)
