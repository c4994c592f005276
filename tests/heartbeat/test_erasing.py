"""A beat erases the bytes of memory items that are gone."""

from castore.langgraph import CastoreStore
from tests.helpers import backup_running, holds


def test_a_deleted_items_bytes_are_gone_by_the_next_beat(store, clock):
    memory = CastoreStore(store)
    for namespace, key in (("a", "SECRET"), ("a", "kept"), ("b", "SECRET")):
        memory.put((namespace,), key, {"text": key})
    clock.advance(7200)
    assert store.beat().archived == 2
    memory.delete(("a",), "SECRET")
    memory.delete(("b",), "SECRET")
    with backup_running(store):
        store.beat()
    assert holds(store.root, "SECRET")
    assert store.beat().problems == []
    assert not holds(store.root, "SECRET")
    assert [item.key for item in memory.search(())] == ["kept"]


def test_a_quiet_namespace_is_erased_when_its_item_expires(store, clock):
    memory = CastoreStore(store)
    memory.put(("a",), "k", {"text": "SECRET"}, ttl=24 * 60)
    clock.advance(7200)
    store.beat()
    assert holds(store.root, "SECRET")
    clock.advance(24 * 3600)
    assert store.beat().problems == []
    assert not holds(store.root, "SECRET")
