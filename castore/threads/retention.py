"""Dropping old checkpoints, and never one that a kept checkpoint needs."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from castore.errors import Error
from castore.graphs import lookup
from castore.schema import records as r
from castore.schema.records import Node, Record, State
from castore.storage import access, layout
from castore.storage.log import generations
from castore.storage.log.copying import Copier
from castore.storage.log.manifest import Draft, Log
from castore.storage.root import Root
from castore.system import host

_GROWTH_MIN_BYTES = 16 * 1024


class Plan(NamedTuple):
    """The records of the next generation, and how many checkpoints it leaves out."""

    records: Iterable[Record]
    dropped: int


def keep_up(root: Root, name: str, state: State, count: int) -> None:
    """Prune after a write, once the thread has grown by a fifth: a constant cost for each byte."""
    grown = state.size - state.pruned_size
    enough = grown >= max(_GROWTH_MIN_BYTES, state.pruned_size // 5)
    if enough and state.checkpoints > count:
        try:
            apply(root, name, lambda log: keep_last(log, count), f"keep_last={count}", wait=False)
        except Error as error:  # the write itself is safe, so its caller must not think it failed
            warnings.warn(
                f"old checkpoints were not dropped: {error}", RuntimeWarning, stacklevel=4
            )


def apply(root: Root, name: str, plan: Callable[[Log], Plan], why: str, *, wait: bool) -> int:
    """Replace a thread's manifest by what `plan` keeps. Returns the checkpoints dropped."""
    impulse = layout.impulse_of(name)
    return access.retrying(root, name, lambda: _apply(root, impulse, plan, why, wait))


def _apply(root: Root, impulse: str, plan: Callable[[Log], Plan], why: str, wait: bool) -> int:
    with generations.locked(root, impulse, wait=wait) as log:
        if log is None or not (chosen := plan(log)).dropped:
            return 0
        old = log

        def fill(draft: Draft) -> None:
            copier = Copier(root, old, draft)
            for record in chosen.records:
                copier.copy(record)
            note = r.Pruned(by=host.operator(), why=why, op=old.state.op, path=old.state.path)
            note.status, note.due = old.state.status, old.state.due
            if (draft.state.status, draft.state.due) == (note.status, note.due):
                note.status = note.due = None
            draft.append(note)

        generations.supersede(root, log, log.header, fill, log.append)
        return chosen.dropped


def keep_last(log: Log, count: int) -> Plan:
    """Keep the newest `count` checkpoints and the pinned ones. A run's steps are all kept."""
    pinned = set(log.state.pins.values())
    if log.state.shape == "graph":
        return _keep_last_nodes(log, count, pinned)
    saves = [(each.at, each.op) for each in log.records() if isinstance(each, r.Save)]
    kept = {at for at, _ in saves[-count:]} | {at for at, op in saves if op in pinned}
    if len(kept) == len(saves):
        return Plan((), 0)
    notes = _notes_since(log, saves[-count:][0][0])
    records = (each for each in log.records() if each.at in kept or each.at in notes)
    return Plan(records, len(saves) - len(kept))


def _notes_since(log: Log, cutoff: int) -> set[int]:
    """The records other than checkpoints to keep: recent ones, and those that state rests on."""
    cutoff = min(cutoff, log.state.job or cutoff)
    kept, last = set(), {}
    for each in log.records():
        if isinstance(each, r.Header | r.Save | Node | r.Writes | r.Pruned):
            continue
        if each.at >= cutoff:
            kept.add(each.at)
        if isinstance(each, r.Move | r.Break | r.Attempt | r.Pin):
            last[each.kind, each.name if isinstance(each, r.Pin) else ""] = each.at
    return kept | set(last.values())


def visible_nodes(log: Log) -> dict[str, list[Node]]:
    """Each namespace's checkpoints, oldest first, without their values."""
    return {
        ns: [replace(log.get(at, Node), values={}) for at in list(nodes.values())]
        for ns, nodes in list(lookup.index(log).nodes.items())
    }


def _keep_last_nodes(log: Log, count: int, pinned: Collection[int]) -> Plan:
    """A subgraph's checkpoints go with the root checkpoint that they ran under."""
    spaces = visible_nodes(log)
    roots = spaces.get("", [])
    dropped_roots = {node.id for node in roots[:-count] if node.op not in pinned}
    kept = [
        node
        for nodes in spaces.values()
        for position, node in enumerate(nodes)
        if node.op in pinned or (position >= len(nodes) - count and node.under not in dropped_roots)
    ]
    return keep_nodes(log, kept)


def keep_nodes(log: Log, kept: Collection[Node]) -> Plan:
    """Keep these checkpoints of a graph, and what they are rebuilt from."""
    known = lookup.index(log)
    dropped = sum(map(len, known.nodes.values())) - len(kept)
    if not dropped:
        return Plan((), 0)
    cutoff = min((node.at for node in kept if not node.ns), default=log.end)
    notes = _notes_since(log, cutoff)
    # Writes can come before their checkpoint, whose id will be above all that are known.
    tops = {ns: max(nodes) for ns, nodes in known.nodes.items()}
    early = {(ns, id) for ns, id in known.writes if id > tops.get(ns, "")} - known.hidden.keys()
    ids = {(node.ns, node.id) for node in kept}
    return Plan(closure(log, kept, ids | early, notes), dropped)


def closure(
    log: Log,
    kept: Collection[Node],
    with_writes: Collection[tuple[str, str]],
    notes: Collection[int],
) -> Iterator[Record]:
    """The records of those checkpoints. Ancestors that they need stay, hidden and stripped."""
    ids = {(node.ns, node.id) for node in kept}
    needed: dict[tuple[str, str], frozenset[str]] = {}
    for node in kept:
        for ancestor, channels in lookup.lineage(log, node, node.rebuilt):
            before = needed.get((ancestor.ns, ancestor.id), frozenset())
            if channels <= before:
                break
            needed[ancestor.ns, ancestor.id] = before | channels
    for each in log.records():
        if not isinstance(each, Node | r.Writes):
            if each.at in notes:
                yield each
        elif (each.ns, each.id) in (ids if isinstance(each, Node) else with_writes):
            yield each
        elif channels := needed.get((each.ns, each.id), frozenset()):
            yield from _stripped(each, channels)


def _stripped(record: Node | r.Writes, channels: frozenset[str]) -> Iterator[Record]:
    if isinstance(record, Node):
        keys = {lookup.key_of(channel) for channel in channels}
        record = replace(record, hidden=True)
    else:
        keys = {write.key for write in lookup.writes_in(record) if write.channel in channels}
    values = {key: value for key, value in record.values.items() if key in keys}
    if values or isinstance(record, Node):
        yield replace(record, values=values, status=None)
