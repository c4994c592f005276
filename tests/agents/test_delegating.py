"""A tool that hands its work to a child."""

import pytest

import castore
from tests.agents.test_durability import job_of, make, refund
from tests.helpers import notes

child = castore.handler("refund")(refund)


async def delegate(order: str) -> str:
    return castore.spawn(child, order).result()


def test_a_tool_that_is_no_step_spawns_each_child_once(store):
    job = job_of(make(delegate, metadata={"castore": False}))
    assert store.run(job, "a b", thread="t") == "a refunded, b refunded"
    assert sorted(notes()) == ["a", "b", "model", "model"]


def test_an_ordinary_tool_that_spawns_is_told_the_remedy(store):
    with pytest.raises(castore.Diverged, match="or give the tool metadata="):
        store.run(job_of(make(delegate)), "a", thread="t")
