"""Forks: a new thread that starts from another's checkpoint, and needs nothing of it afterwards."""

from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import msgspec
from msgspec.structs import replace

from castore.errors import Conflict, NotFound, Unstorable, UsageError
from castore.graphs import lookup
from castore.schema import records as r
from castore.schema.records import Record
from castore.storage import access
from castore.storage.content.packing import Encoded
from castore.storage.content.reading import Reader
from castore.storage.log.copying import Copier
from castore.storage.log.manifest import Draft, Log
from castore.storage.root import Root
from castore.system import clock, host
from castore.text import choices_hint, command, storable
from castore.threads import checkpoints, listing, retention, saving

Copies = Iterator[tuple[Record, Mapping[str, Encoded]]]


def fork(
    root: Root, log: Log, name: str, at: checkpoints.At, edits: Mapping[str, Any], label: str
) -> None:
    encoded = saving.encode_state(edits, "set of edits")
    _check_policy(root, encoded, label)
    start = checkpoints.find(log, at)
    if log.state.shape == "graph":
        copies = _graph(log, start, encoded)
    else:
        copies = _run(log, start, encoded) if log.state.shape == "run" else _plain(start, encoded)

    def fill(draft: Draft) -> None:
        copier = Copier(root, log, draft)
        for record, changed in copies:
            if isinstance(record, r.Stage):
                record = replace(record, seq=draft.header.seq, lane=None, after=[])
            copier.copy(replace(record, status=None, due=None), changed)
        # The last record dates the fork, so that retention does not take it for an old thread.
        why = f"forked from {log.name!r} at {start.op}"
        status: r.Status | None = "held" if draft.state.job else None
        draft.append(r.Forked(by=host.operator(), why=storable(why), status=status))

    origin = r.Origin(
        storable(log.name), log.header.id, start.op, host.operator(), storable(label), [*encoded]
    )
    _create(root, log, name, fill, origin)


def copy_graph(root: Root, log: Log, name: str) -> None:
    """Copy all of a graph thread's checkpoints and writes to a new thread."""

    def fill(draft: Draft) -> None:
        copier = Copier(root, log, draft)
        for record in log.records():
            if isinstance(record, r.Node | r.Writes):
                copier.copy(replace(record, status=None, path=""))
        why = storable(f"copied from {log.name!r}")
        draft.append(r.Forked(by=host.operator(), why=why, status=lookup.head_status(draft)))

    if log.state.shape == "graph":
        origin = r.Origin(storable(log.name), log.header.id, log.state.op, host.operator())
        _create(root, log, name, fill, origin)


def _create(
    root: Root, parent: Log, name: str, fill: Callable[[Draft], None], origin: r.Origin
) -> None:
    if above := parent.header.origin:  # so that `rm --forks` finds it after its parent has gone
        origin.ancestors = [*above.ancestors, above.id]
    if not access.create(root, name, fill, origin=origin)[1]:
        raise Conflict(
            f"thread {name!r} already exists",
            hint=f"choose another name, or delete it with `{command('rm', name)}`",
        )


def _check_policy(root: Root, edits: Mapping[str, Encoded], label: str) -> None:
    root.reload()
    if root.config.require_label and not label.strip():
        raise UsageError(
            "this store requires a label on every fork",
            hint="say what the fork is for, with --label or label=",
        )
    for key in edits:
        if not any(fnmatchcase(key, pattern) for pattern in root.config.editable):
            raise UsageError(
                f"a fork may not edit {key!r} in this store",
                hint=f"`editable` under [fork] in config.toml allows {list(root.config.editable)}",
            )


def _plain(start: Record, edits: Mapping[str, Encoded]) -> Copies:
    if not isinstance(start, r.Save):
        raise UsageError(f"checkpoint {start.op} is no save", hint="fork from an earlier one")
    ages = {k: (clock.now(), age[1]) if k in edits else age for k, age in start.ages.items()}
    yield replace(start, pin=None, ages=ages), edits


def _run(log: Log, start: Record, edits: Mapping[str, Encoded]) -> Copies:
    """The run up to that checkpoint. An edit replaces an argument, a result or an answer."""
    state = checkpoints.entries(log, start)
    editable = {key: at for key, at in state.items() if isinstance(at[0], r.Stage | r.Call)}
    changed: dict[int, dict[str, Encoded]] = {}
    for key, (record, inner) in checkpoints.select(log, editable, edits).items():
        changed.setdefault(record.at, {})[inner] = edits[key]
    for record in log.records():
        if record.at <= start.at and isinstance(record, r.Stage | r.Call | r.Retried):
            yield record, changed.get(record.at, {})


def _graph(log: Log, start: Record, edits: Mapping[str, Encoded]) -> Copies:
    """The checkpoint without its pending writes, so that the next nodes run afresh."""
    if not isinstance(start, r.Node) or start.ns:
        raise UsageError(
            f"checkpoint {start.op} of thread {log.name!r} is not one of the top-level graph",
            hint=f"`{command('log', log.name)}` shows those that are",
        )
    changed = {lookup.key_of(c): _channel_value(log, start, c, edits[c]) for c in edits}
    kept = [start]
    for ns, nodes in retention.visible_nodes(log).items():  # subgraphs with a memory of their own
        kept += [node for node in nodes if ns and not node.under and node.op < start.op][-1:]
    stages = [each.at for each in log.records(0, start.at) if isinstance(each, r.Stage)]
    for record in retention.closure(log, kept, (), stages[-1:]):
        if isinstance(record, r.Node) and (record.ns, record.id) == ("", start.id):
            rebuilt = [channel for channel in record.rebuilt if channel not in edits]
            yield replace(record, rebuilt=rebuilt), changed
        else:
            yield record, {}


def _channel_value(log: Log, node: r.Node, channel: str, edit: Encoded) -> Encoded:
    """An edit as the graph's serializer would have written it."""
    known = [*lookup.channels(node), *node.rebuilt]
    if channel not in known:
        raise NotFound(
            f"that checkpoint of thread {log.name!r} has no channel {channel!r}",
            hint=choices_hint(channel, known),
        )
    data = b"".join(edit.segments())
    stock = Reader(log).locate(node, lookup.FRAME).value.type == "serde:msgpack"
    if not stock or edit.type != "json" or b'{"$":' in data:
        raise Unstorable(
            f"can't edit {channel!r}: that takes plain JSON data and the default serializer",
            hint="fork with no edits, then call graph.update_state on the fork",
        )
    return Encoded("serde:msgpack", msgspec.msgpack.encode(msgspec.json.decode(data)))


def family(root: Root) -> dict[str, list[r.Header]]:
    """Every fork's first record, by its parent's incarnation."""
    found: dict[str, list[r.Header]] = {}
    for header in listing.select(root, None, None, lambda log: log.header):
        if header.origin:
            found.setdefault(header.origin.id, []).append(header)
    return found


def descendants(root: Root, incarnations: set[str]) -> list[str]:
    """The names of those threads' forks, parents before children."""
    forks = [header for headers in family(root).values() for header in headers]
    found = [h for h in forks if h.origin and incarnations & {h.origin.id, *h.origin.ancestors}]
    return [header.full_name for header in sorted(found, key=lambda header: header.seq)]
