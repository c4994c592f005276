"""Graph threads: checkpoints that form a tree by id, each with its tasks' pending writes."""

import threading
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from castore.errors import Conflict, UsageError
from castore.schema.records import Node, State, Status, Value, Writes
from castore.storage import access
from castore.storage.content.packing import RAW_BYTES, Encoded, Packer, reference
from castore.storage.content.reading import Reader, Stored
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.threads import claims

FRAME, METADATA = "#frame", "#metadata"
ERROR_SLOT, QUESTION_SLOT = -1, -3
_INPUT = "__start__"
_HINTS_MAX = 8


def key_of(channel: str) -> str:
    return f"#{channel}" if channel.startswith("#") else channel


def channels(node: Node) -> dict[str, str]:
    """Each channel that has a value, and its key in the record."""
    return {key.removeprefix("#"): key for key in node.values if key not in (FRAME, METADATA)}


class Write(NamedTuple):
    task_path: str
    task: str
    slot: int
    channel: str
    record: Writes
    key: str


def writes_in(record: Writes) -> Iterator[Write]:
    for key in record.values:
        slot, _, channel = key.partition(":")
        yield Write(record.task_path, record.task, int(slot), channel, record, key)


class Index:
    """Where each checkpoint and its writes are. Checkpoints are in the order of their first put."""

    def __init__(self) -> None:
        self.nodes: dict[str, dict[str, int]] = {}
        self.hidden: dict[tuple[str, str], int] = {}
        self.writes: dict[tuple[str, str], list[int]] = {}
        self.end = 0
        self.mutex = threading.Lock()

    def add(self, records: Iterable[object]) -> None:
        for record in records:
            if isinstance(record, Writes):
                self.writes.setdefault((record.ns, record.id), []).append(record.at)
            elif isinstance(record, Node) and record.hidden:
                self.hidden[record.ns, record.id] = record.at
            elif isinstance(record, Node):
                self.nodes.setdefault(record.ns, {})[record.id] = record.at


def index(log: Log) -> Index:
    found: Index = log.memo.get("graph") or log.memo.setdefault("graph", Index())
    while (start := found.end) < (stop := log.end):
        # Read outside the mutex: reading may take the manifest's lock, whose holder may be here.
        fresh = Index()
        fresh.add(log.records(start, stop))
        with found.mutex:
            if found.end == start:
                for ns, nodes in fresh.nodes.items():
                    found.nodes.setdefault(ns, {}).update(nodes)
                for key, offsets in fresh.writes.items():
                    found.writes[key] = [*found.writes.get(key, ()), *offsets]
                found.hidden.update(fresh.hidden)
                found.end = stop
    return found


def node(log: Log, ns: str, id: str | None, *, hidden: bool = False) -> Node | None:
    """A checkpoint by id, or the namespace's head: the last one put, whatever its id says."""
    state = log.state
    if state.shape != "graph":
        return None
    if not ns and state.head:
        head = log.get(state.head, Node)
        if id in (None, head.id) and head.id in state.writes:
            return head
    known = index(log)
    with known.mutex:
        nodes = known.nodes.get(ns, {})
        at = next(reversed(nodes.values()), None) if id is None else nodes.get(id)
    if at is None and hidden and id:
        at = known.hidden.get((ns, id))
    return log.get(at, Node) if at else None


def write_records(log: Log, ns: str, id: str) -> list[Writes]:
    state = log.state
    if not ns and (id in state.writes or id > state.top):
        offsets = state.writes.get(id, [])
    else:
        offsets = index(log).writes.get((ns, id), [])
    return [log.get(at, Writes) for at in offsets]


def pending(log: Log, ns: str, id: str) -> list[Write]:
    """A regular slot keeps its first write, and a special (negative) slot its last."""
    slots: dict[tuple[str, int], Write] = {}
    for record in write_records(log, ns, id):
        for write in writes_in(record):
            if write.slot < 0 or (write.task, write.slot) not in slots:
                slots[write.task, write.slot] = write
    return sorted(slots.values(), key=lambda write: write[:3])


def signals(records: Iterable[Writes]) -> list[Write]:
    """The errors and questions that tasks have raised and not yet got past."""
    last: dict[str, Write] = {}
    for record in records:
        writes = list(writes_in(record))
        if raised := [write for write in writes if write.slot in (ERROR_SLOT, QUESTION_SLOT)]:
            last[record.task] = raised[-1]
        elif any(write.slot >= 0 for write in writes):
            last.pop(record.task, None)
    return list(last.values())


def head_signals(log: Log) -> list[Write]:
    head = node(log, "", None)
    return signals(write_records(log, "", head.id)) if head else []


def lineage(log: Log, start: Node, wanted: Iterable[str]) -> Iterator[tuple[Node, frozenset[str]]]:
    """Each ancestor, nearest first, with those of the channels that are still being rebuilt."""
    remaining, seen = frozenset(wanted), {start.id}
    current: Node | None = start
    while current and remaining and current.parent and current.parent not in seen:
        seen.add(current.parent)
        if current := node(log, start.ns, current.parent, hidden=True):
            yield current, remaining
            remaining -= {channel for channel in remaining if key_of(channel) in current.values}


def history(
    reader: Reader, start: Node, wanted: Sequence[str]
) -> dict[str, tuple[Stored | None, list[Write]]]:
    """For each channel, its last stored value before `start` and the writes since, oldest first."""
    seeds: dict[str, Stored] = {}
    found: dict[str, list[Write]] = {channel: [] for channel in wanted}
    for ancestor, remaining in lineage(reader.log, start, wanted):
        for write in reversed(pending(reader.log, start.ns, ancestor.id)):
            if write.channel in remaining:
                found[write.channel].append(write)
        for channel in remaining:
            if key_of(channel) in ancestor.values:
                seeds[channel] = reader.locate(ancestor, key_of(channel))
    return {channel: (seeds.get(channel), writes[::-1]) for channel, writes in found.items()}


def require_graph(log: Log) -> None:
    state = log.state
    if state.shape == "plain" or (state.shape == "run" and state.status != "running"):
        raise UsageError(
            f"thread {log.name!r} is a {state.shape} thread, not a graph's",
            hint="give the graph another thread id",
        )


def _status(state: State, records: Sequence[Writes]) -> Status | None:
    """The status that a root checkpoint's writes imply, unless a handler is in charge of it."""
    if state.job and (state.due is not None or state.status not in ("open", "waiting", "done")):
        return None
    status = _implied(signals(records))
    return None if status == state.status else status


def _implied(raised: Sequence[Write]) -> Status:
    slots = {write.slot for write in raised}
    return "failed" if ERROR_SLOT in slots else "waiting" if slots else "open"


def head_status(log: Log) -> Status:
    return _implied(head_signals(log))


def put_node(
    root: Root,
    log: Log,
    record: Node,
    encoded: Mapping[str, Encoded],
    parent: Node | None,
    inherited: Iterable[str] = (),
) -> None:
    """Commit a checkpoint with new values, and those of its parent under the `inherited` keys."""
    require_graph(log)
    if record.rebuilt and record.parent and log.generation and not parent:
        raise Conflict(
            f"checkpoint {record.parent} of thread {log.name!r} was pruned while a run needed it",
            hint="start the run again from a checkpoint that is kept",
        )
    with Packer(root, log) as packer:
        values = {}
        for key in inherited if parent else ():
            assert parent is not None
            values[key] = reference(key, packer.reader.locate(parent, key))
        hints = None
        for key, plain in encoded.items():
            # A frame is never the same twice, and a small one is not worth a delta.
            value = (
                packer.tiny(plain, RAW_BYTES) if key in (FRAME, METADATA) else packer.tiny(plain)
            )
            if value is None:
                hints = _hints(packer.reader, parent) if hints is None else hints
                value = packer.pack(key, plain, packer.base(parent, key), hints.get(key, ()))
            values[key] = value
    record.values, record.stored = values, packer.stored

    def decide(state: State) -> Node:
        claims.check_held(root, log)
        is_new = not record.ns and record.id > state.top
        first = None if is_new else node(log, record.ns, record.id)
        record.again, record.op = first is not None, first.op if first else 0
        if not record.ns and not first:
            early = write_records(log, "", record.id)
            record.status = _status(state, early) if early or state.status != "open" else None
        return record

    access.commit(root, log, decide)


def _hints(reader: Reader, parent: Node | None) -> dict[str, list[Stored]]:
    """A channel's new bytes are mostly what the last tasks wrote to it, which is stored already."""
    hints: dict[str, list[Stored]] = {}
    for record in write_records(reader.log, parent.ns, parent.id)[-_HINTS_MAX:] if parent else ():
        for write in writes_in(record):
            hints.setdefault(key_of(write.channel), []).append(reader.locate(record, write.key))
    return hints


def _pack_write(packer: Packer, record: Writes, key: str, plain: Encoded) -> Value:
    """A write is often the channel's value changed a little, or a part of the graph's input."""
    log = packer.reader.log
    head = log.get(log.state.head, Node) if log.state.head and not record.ns else None
    own = packer.base(head, key_of(key.partition(":")[2]))
    if given := packer.base(head, _INPUT):
        return packer.pack(key, plain, None, [given])
    # Looking for a short write in a long value costs more than storing it.
    return packer.pack(
        key, plain, own if own and own.size <= 8 * sum(map(len, plain.segments())) else None
    )


def put_writes(root: Root, log: Log, record: Writes, encoded: Mapping[str, Encoded]) -> None:
    """Commit one task's writes, all or none. `encoded` is keyed `SLOT:CHANNEL`."""
    require_graph(log)
    with Packer(root, log) as packer:
        record.values = {
            key: packer.tiny(plain) or _pack_write(packer, record, key, plain)
            for key, plain in encoded.items()
        }
    record.stored = packer.stored

    def decide(state: State) -> Writes:
        claims.check_held(root, log)
        record.status = None
        matters = state.status != "open" or min(encoded)[0] == "-"
        if matters and not record.ns:
            head = node(log, "", None)
            if head and head.id == record.id:
                record.status = _status(state, [*write_records(log, "", record.id), record])
        return record

    access.commit(root, log, decide)


def new_node(
    ns: str, id: str, parent: str | None, metadata: Mapping[str, Any], present: Container[str]
) -> Node:
    """A checkpoint's record, with what retention must know copied out of its opaque metadata."""
    counters = metadata.get("counters_since_delta_snapshot") or ()
    # A subgraph that starts anew for each task has that task's id in its namespace.
    under = (metadata.get("parents") or {}).get("") if ":" in ns else None
    return Node(id, ns, parent or None, under, [c for c in counters if c not in present])
