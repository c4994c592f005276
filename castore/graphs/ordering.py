"""Listing checkpoints newest first. Ids interleave namespaces and threads; each keeps its order."""

import heapq
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from castore.graphs import lookup
from castore.schema.records import Node
from castore.storage import access
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.threads import listing


class Key(NamedTuple):
    id: str
    thread: str
    ns: str


class Wanted(NamedTuple):
    """None stands for any."""

    ns: str | None
    id: str | None
    before: str | None


def of_thread(root: Root, name: str, wanted: Wanted) -> Iterator[Key]:
    spaces = access.using(root, name, lambda log: lookup.in_order(log) if log else {})

    def keys(ns: str) -> list[Key]:
        ids, limit = list(spaces[ns]), wanted.before
        if limit:
            ids = ids[: ids.index(limit)] if limit in ids else [id for id in ids if id < limit]
        return [Key(id, name, ns) for id in reversed(ids) if wanted.id in (None, id)]

    return heapq.merge(*(keys(ns) for ns in spaces if wanted.ns in (None, ns)), reverse=True)


def of_store(root: Root, wanted: Wanted) -> Iterator[Key]:
    """A thread's records are read only once the listing has got down to its highest id."""

    def keys(top: str, name: str) -> Iterator[tuple[Key, bool]]:
        yield Key(top, name, ""), False
        yield from ((key, True) for key in of_thread(root, name, wanted))

    tops = listing.select(root, None, None, lambda log: (_highest_id(log), log.name))
    merged = heapq.merge(*(keys(top, name) for top, name in tops if top), reverse=True)
    return (key for key, is_real in merged if is_real)


def _highest_id(log: Log) -> str:
    state = log.state
    if state.shape != "graph":
        return ""
    since_head = takewhile(lambda record: record.at > state.head, log.backwards())
    return max([state.top, *(each.id for each in since_head if isinstance(each, Node))])
