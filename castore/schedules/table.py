"""A store's schedules. They are the state of one thread that castore keeps for itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import msgspec
from msgspec import Struct

from castore.schedules.timing import Timing
from castore.schema import records as r
from castore.storage import access, bell, layout
from castore.storage.content.reading import Reader
from castore.storage.log.commit import commit
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.threads import retention
from castore.threads.claims import Claim
from castore.values import decoding, encoding

THREAD = f"{layout.OWN}schedules"
IMPULSE = layout.impulse_of(THREAD)

Missed = Literal["latest", "all", "skip"]
Overlap = Literal["skip", "queue", "allow"]


class Plan(Struct, frozen=True):
    """What to stage, and when. Arguments stay encoded, so any daemon can stage them."""

    timing: Timing
    missed: Missed
    overlap: Overlap
    job: dict[str, Any]  # the fields of its `stage` record
    arguments: dict[str, tuple[str, bytes]]
    delay_s: float | None = None


class Progress(Struct):
    """Every due time up to `until` has been fired or skipped."""

    until: float
    paused: bool = False
    fired: int = 0
    skipped: int = 0
    last: str | None = None  # the thread of the latest firing


class Row(Struct):
    plan: Plan
    progress: Progress


Table = dict[str, Row]


def read(root: Root) -> Table:
    def load(log: Log | None) -> Table:
        if not log or not log.state.head:
            return {}
        reader, record = Reader(log), log.record_at(log.state.head)
        rows: dict[str, dict[str, Any]] = {}
        for key in record.values:
            part, _, name = key.partition(":")
            rows.setdefault(name, {})[part] = decoding.load(reader, reader.locate(record, key))
        return msgspec.convert(rows, Table)

    return access.using(root, THREAD, load)


@contextmanager
def changing(root: Root, wait_s: float) -> Iterator[Table]:
    """The table, under its thread's claim. It is saved if the block changes it."""
    with Claim(root, THREAD, wait_s):
        table = read(root)
        before = _flat(table)
        yield table
        if (after := _flat(table)) != before:
            _save(root, after)


def _flat(table: Table) -> dict[str, Any]:
    rows = msgspec.to_builtins(table, builtin_types=[bytes])
    return {f"{part}:{name}": value for name, row in rows.items() for part, value in row.items()}


def _save(root: Root, state: dict[str, Any]) -> None:
    encoded = {key: encoding.encode(value, key) for key, value in state.items()}

    def write(log: Log) -> r.State:
        before = log.record_at(log.state.head) if log.state.head else None
        commit(root, log, lambda _: r.Save(), lambda packer: packer.pack_all(encoded, before))
        return log.state

    retention.keep_up(root, THREAD, access.existing(root, THREAD, write), 1)
    bell.ring(root, IMPULSE)
