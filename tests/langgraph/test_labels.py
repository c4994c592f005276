"""Labels that a saver takes from a call's config."""

import asyncio
import uuid

import pytest
from langgraph.checkpoint.memory import InMemorySaver

import castore
import castore.langgraph
from castore.langgraph import CastoreSaver
from tests.helpers import records
from tests.langgraph.test_saver import chat

HELLO = {"messages": ["hello"]}


def of_user(store, user):
    return sorted(thread.name for thread in store.threads(labels={"user_id": user}))


def test_named_keys_become_labels_however_the_graph_is_run(store):
    graph, user = chat(CastoreSaver(store.root, labels=["user_id", "team"])), uuid.uuid4()
    for _ in range(2):
        graph.invoke(HELLO, {"configurable": {"thread_id": "a", "user_id": user, "token": "x"}})
    config = {"configurable": {"thread_id": "b"}, "metadata": {"user_id": str(user)}}
    asyncio.run(graph.ainvoke(HELLO, config))
    job = castore.langgraph.handler("chat", graph)
    store.run(job, HELLO, thread="c", config={"metadata": {"user_id": user}})
    graph.invoke(HELLO, {"configurable": {"thread_id": "a"}})
    graph.invoke(HELLO, {"configurable": {"thread_id": "other", "user_id": 7}})
    assert (of_user(store, user), of_user(store, 7)) == (["a", "b", "c"], ["other"])
    assert store.thread("a").labels == {"user_id": str(user)}
    assert len(records(store, "a", "label")) == 1


def test_imported_threads_get_their_labels(store):
    chat(old := InMemorySaver()).invoke(HELLO, {"configurable": {"thread_id": "a", "user_id": "u"}})
    CastoreSaver(store, labels="user_id").import_from(old)
    assert of_user(store, "u") == ["a"]


def test_a_value_that_is_no_label_is_refused(store):
    graph = chat(CastoreSaver(store, labels=["user_id"]))
    with pytest.raises(castore.UsageError, match="'user_id' is of type list"):
        graph.invoke(HELLO, {"configurable": {"thread_id": "a", "user_id": [1]}})
