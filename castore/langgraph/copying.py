"""Any saver as a source for an import, through its public methods."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from castore.errors import Conflict
from castore.graphs import writing
from castore.graphs.importing import Incoming, Source, time_of
from castore.langgraph import serializing
from castore.langgraph.pauses import NULL_TASK
from castore.schema.records import Writes


def threads_of(
    saver: BaseCheckpointSaver[Any], serde: SerializerProtocol, thread_ids: Iterable[Any] | None
) -> list[Source]:
    configs: list[Any] = [None]
    if thread_ids is not None:
        listed = [thread_ids] if isinstance(thread_ids, str) else thread_ids
        configs = [{"configurable": {"thread_id": thread_id}} for thread_id in listed]
    found: dict[Any, list[tuple[str, str]]] = {}
    for config in configs:
        for each in saver.list(config):
            at = each.config["configurable"]
            found.setdefault(at["thread_id"], []).append((at["checkpoint_ns"], at["checkpoint_id"]))
    return [
        Source(str(thread_id), _oldest_first(keys), partial(_fetch, saver, serde, thread_id))
        for thread_id, keys in found.items()
    ]


def _oldest_first(keys: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Namespaces are interleaved by id, but within one the saver's own order holds."""
    listed: dict[str, list[str]] = {}
    for ns, id in keys:
        listed.setdefault(ns, []).append(id)
    return [(ns, listed[ns].pop()) for ns, _ in sorted(keys, key=lambda key: key[1])]


def _fetch(
    saver: BaseCheckpointSaver[Any], serde: SerializerProtocol, thread_id: Any, ns: str, id: str
) -> Incoming:
    found = saver.get_tuple(serializing.config_of(thread_id, ns, id))
    if found is None:
        raise Conflict(
            f"checkpoint {id} of thread {thread_id!r} went away during the import",
            hint="import again once nothing prunes the source",
        )
    values = found.checkpoint["channel_values"]
    parent = found.parent_config["configurable"]["checkpoint_id"] if found.parent_config else None
    node = writing.new_node(ns, id, parent, found.metadata, values)
    node.time = time_of(found.checkpoint.get("ts"))
    encoded = serializing.dump_frame(serde, found.checkpoint, found.metadata)
    incoming = Incoming(node, encoded | serializing.dump_channels(serde, values, list(values)), [])
    # A saver gives the writes in order but not their task paths, so make up paths that keep it.
    positions: Counter[str] = Counter()
    for task, channel, value in found.pending_writes or ():
        if not incoming.writes or incoming.writes[-1][0].task != task:
            rank = len(incoming.writes)
            path = "" if task == NULL_TASK and not rank else f"~{rank:08d}"
            incoming.writes.append((Writes(id, task, ns, path), {}))
        slot = WRITES_IDX_MAP.get(channel, positions[task])
        positions[task] += slot >= 0
        incoming.writes[-1][1][f"{slot}:{channel}"] = serializing.dump(
            serde, value, f"a write to {channel!r}"
        )
    return incoming
