"""Pydantic AI's own suite for durable engines. No cell is declared unsupported."""

import itertools

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import castore
from castore.pydantic_ai import CastoreDurability
from tests.helpers import records

pytestmark = pytest.mark.slow


class Engine:
    name = "castore"

    def __init__(self, store):
        self.store, self.handlers, self.numbers = store, {}, itertools.count()

    def durability(self):
        return CastoreDurability()

    async def run(self, agent, prompt):
        @castore.handler("agent")
        async def job():
            return (await agent.run(prompt)).output

        return await self.attempt(job, f"run-{next(self.numbers)}")

    async def recover(self, run, *, after=None):
        """A finished run only returns its result, so replay a fork from one of its steps."""
        last = records(self.store, run.id, "step")[:after][-1]["op"]
        fork = self.store.thread(run.id).fork(f"run-{next(self.numbers)}", at=last)
        return await self.attempt(self.handlers[run.id], fork.name)

    async def attempt(self, job, name):
        self.handlers[name] = job
        try:
            output = await self.store.arun(job, thread=name)
        except Exception as error:
            output = error
        steps = records(self.store, name, "step")
        units = [step["slot"] for step in steps if "error" not in step]
        return EngineRun(name, output, units, failed=[s["slot"] for s in steps if "error" in s])


class TestCastore(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, store):
        return Engine(store)
