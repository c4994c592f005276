"""A pytest plugin that gives SqliteStore's tests a CastoreStore, in a new folder each time."""

import asyncio
import tempfile
from contextlib import asynccontextmanager, contextmanager

import pytest
from langgraph.store.sqlite import AsyncSqliteStore, SqliteStore

from castore.langgraph import CastoreStore

NOT_FOR_CASTORE = {
    "test_store.py::test_vector_store_initialization": "it looks for SQL tables",
    "test_store.py::test_nonnull_migrations": "it reads SQL migrations",
    "test_store.py::test_escape_glob_literal": "it tests a helper for SQL's GLOB",
    "test_store.py::test_namespace_match_pattern": "it tests a helper for SQL's REGEXP",
    "test_store.py::test_list_namespaces_prefix_uses_indexable_condition": "it reads SQL text",
    "test_store.py::test_sql_injection_vulnerability": "it wants keys that SQL can't quote refused",
    "test_async_store.py::test_no_running_loop": "it wants sync calls refused, as aiosqlite needs",
}


class AwaitedStore(CastoreStore):
    """AsyncSqliteStore's own methods are coroutines. BaseStore's stay as they are."""

    async def setup(self):
        super().setup()

    async def sweep_ttl(self):
        return await asyncio.to_thread(super().sweep_ttl)

    async def start_ttl_sweeper(self):
        self.sweeping = CastoreStore(self.store, ttl=self.ttl_config)
        self.sweeping.start_ttl_sweeper()

    async def stop_ttl_sweeper(self):
        return self.sweeping.stop_ttl_sweeper()


def as_sqlite_reads_them(ttl=None, index=None):
    """BaseStore says that a read renews an item by default, as castore does and SQLite doesn't."""
    return {"ttl": {"refresh_on_read": False, **(ttl or {})}, "index": index}


@contextmanager
def opened(_, **options):
    options = as_sqlite_reads_them(**options)
    with tempfile.TemporaryDirectory() as folder, CastoreStore(folder, **options) as store:
        yield store


@asynccontextmanager
async def aopened(_, **options):
    with tempfile.TemporaryDirectory() as folder:
        yield AwaitedStore(folder, **as_sqlite_reads_them(**options))


SqliteStore.from_conn_string = staticmethod(opened)
AsyncSqliteStore.from_conn_string = staticmethod(aopened)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := NOT_FOR_CASTORE.get(f"{item.path.name}::{item.originalname}"):
            item.add_marker(pytest.mark.skip(reason=reason))
