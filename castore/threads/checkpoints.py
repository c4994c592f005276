"""Finding a thread's checkpoints, and the state that each one holds."""

from collections.abc import Iterable, Iterator
from typing import Any

from castore.errors import NotFound, UsageError
from castore.graphs import lookup
from castore.schema import records as r
from castore.schema.records import Record
from castore.storage.content.reading import Reader
from castore.storage.log.manifest import Log
from castore.text import choices_hint, command
from castore.values import inert
from castore.views.diffing import Change, changes

At = int | str | None
Entries = dict[str, tuple[Record, str]]  # a key of the state: the record that has it, and its key


def is_listed(record: Record) -> bool:
    return r.is_checkpoint(record) and not (isinstance(record, r.Node) and record.hidden)


def newest_first(log: Log) -> Iterator[Record]:
    return filter(is_listed, log.backwards())


def head(log: Log) -> Record | None:
    if log.state.shape == "graph":
        return lookup.node(log, "", None)
    if log.state.shape == "plain":
        return log.record_at(log.state.head) if log.state.head else None
    return next(newest_first(log), None)


def find(log: Log, at: At) -> Record:
    """A checkpoint by op count (negative counts back from the head), pin or id; else the head."""
    if not isinstance(at, int | str | None) and not hasattr(at, "__index__"):
        raise UsageError(f"at is {at!r:.60}", hint="pass an op count, a pin or an id")
    found = head(log) if at is None else _search(log, at)
    if found is None:
        what = "checkpoints yet" if at is None else f"checkpoint {at!r}"
        listing = f"`{command('log', log.name)}` lists what it has"
        hint = choices_hint(str(at), log.state.pins, listing)
        raise NotFound(f"thread {log.name!r} has no {what}", hint=hint)
    if isinstance(found, r.Node):
        return lookup.node(log, found.ns, found.id) or found
    return found


def _search(log: Log, at: int | str) -> Record | None:
    if isinstance(at, str):
        if at in log.state.pins:
            at = log.state.pins[at]
        elif is_number(at):
            at = int(at)
        else:
            return _by_id(log, at)
    for back, record in enumerate(newest_first(log), 1):
        if at in (record.op, -back):
            return record
        if 0 <= at > record.op:
            break
    return None


def is_number(text: str) -> bool:
    return text.isascii() and len(text) < 19 and text.removeprefix("-").isdigit()


def _by_id(log: Log, id: str) -> Record | None:
    """By a graph checkpoint's id, or by a start of it that only one has."""
    nodes = lookup.index(log).nodes.values() if log.state.shape == "graph" else ()
    known = [(each, at) for ids in list(nodes) for each, at in list(ids.items())]
    found = [at for each, at in known if each == id]
    found = found or [at for each, at in known if each.startswith(id)]
    return log.record_at(found[0]) if len(found) == 1 else None


def previous(log: Log, record: Record) -> Record | None:
    if isinstance(record, r.Node):
        return lookup.node(log, record.ns, record.parent) if record.parent else None
    return next((each for each in newest_first(log) if each.at < record.at), None)


def own_entries(record: Record) -> Entries:
    """What one record adds to the state."""
    if isinstance(record, r.Node):
        return {channel: (record, key) for channel, key in lookup.channels(record).items()}
    if isinstance(record, r.Step | r.Answer):
        return {record.slot: (record, "result")} if "result" in record.values else {}
    return {} if isinstance(record, r.Ask) else {key: (record, key) for key in record.values}


def entries(log: Log, record: Record) -> Entries:
    """The state at a checkpoint. A run's is its arguments and every result so far."""
    if log.state.shape != "run":
        return own_entries(record)
    found: Entries = {}
    for each in log.records():
        if each.at > record.at:
            break
        if isinstance(each, r.Retried):
            found = {key: entry for key, entry in found.items() if key not in each.forget}
        found.update(own_entries(each))
    return found


def key_list(keys: Iterable[str] | None) -> list[str] | None:
    if not isinstance(keys, Iterable | None):
        raise UsageError(f"keys is {keys!r:.60}", hint="pass a list of keys")
    return None if keys is None else [keys] if isinstance(keys, str) else list(keys)


def select(log: Log, found: Entries, keys: Iterable[str] | None) -> Entries:
    if keys is None:
        return found
    for key in keys:
        if key not in found:
            raise NotFound(
                f"that checkpoint of thread {log.name!r} has no key {key!r}",
                hint=choices_hint(str(key), found),
            )
    return {key: found[key] for key in keys}


def view(reader: Reader, record: Record, keys: Iterable[str] | None = None) -> dict[str, Any]:
    """The state at a checkpoint as inert JSON."""
    found = entries(reader.log, record)
    rebuilt = record.rebuilt if isinstance(record, r.Node) else []
    found = select(reader.log, found | dict.fromkeys(rebuilt, (record, "")), keys)
    return {
        key: _rebuilt(reader, holder, key)
        if isinstance(holder, r.Node) and key in rebuilt
        else inert.view(reader, reader.locate(holder, inner))
        for key, (holder, inner) in found.items()
    }


def _rebuilt(reader: Reader, node: r.Node, channel: str) -> dict[str, Any]:
    """Only the application has the reducer, so show what it would be given: a seed, then writes."""
    seed, writes = lookup.history(reader, node, [channel])[channel]
    parts = [*([seed] if seed else []), *(reader.locate(w.record, w.key) for w in writes)]
    return {"$": "delta", "v": [inert.view(reader, part) for part in parts]}


def diff(old: Reader, before: Record | None, new: Reader, after: Record) -> Iterator[Change]:
    """What changed between two checkpoints. Values with one hash are not read."""
    left, right = _hashes(old, before) if before else {}, _hashes(new, after)
    same = {key for key, digest in left.items() if digest and right.get(key) == digest}
    was = view(old, before, [key for key in left if key not in same]) if before else {}
    return changes(was, view(new, after, [key for key in right if key not in same]))


def _hashes(reader: Reader, record: Record) -> dict[str, tuple[str, str] | None]:
    found: dict[str, tuple[str, str] | None] = {}
    for key, entry in entries(reader.log, record).items():
        value = reader.locate(*entry).value
        found[key] = (value.type, value.hash) if value.hash else None
    return found | dict.fromkeys(record.rebuilt if isinstance(record, r.Node) else ())
