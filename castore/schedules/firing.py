"""Staging what schedules say is due.

A firing's thread is named for its due time, and is staged before the table moves on. So after a
crash, or with many daemons, it is at worst staged again, which does nothing.
"""

from itertools import islice, takewhile

import msgspec

from castore.errors import Busy
from castore.runs.lifecycle import staging
from castore.schedules import table, timing
from castore.schedules.table import Plan, Row
from castore.schema import records as r
from castore.storage.content.packing import Encoded
from castore.storage.root import Root
from castore.threads import family

LATE_S = 60  # a due time that nothing has fired for this long is missed

_BATCH = 200
_BUSY_S = 0.2
_UNDER_WAY = ("pending", "running", "waiting", "failed", "unresolved")


def next_due(row: Row) -> int | None:
    return None if row.progress.paused else next(row.plan.timing.after(row.progress.until), None)


def _earliest(rows: table.Table) -> float | None:
    return min(filter(None, map(next_due, rows.values())), default=None)


def fire_due(root: Root, now: float) -> float | None:
    """Returns when to call this again, if ever."""
    if (due := _earliest(table.read(root))) is None or due > now:
        return due
    try:
        with table.changing(root, 0) as rows:
            for name, row in rows.items():
                if (due := next_due(row)) is not None and due <= now:
                    _advance(root, name, row, now)
    except Busy:  # another daemon is at it, and may die
        return now + _BUSY_S
    return _earliest(rows)


def _advance(root: Root, name: str, row: Row, now: float) -> None:
    plan, progress = row.plan, row.progress
    if plan.missed == "all":
        passed = takewhile(lambda due: due <= now, plan.timing.after(progress.until))
        times = list(islice(passed, _BATCH))
        count, progress.until = len(times), times[-1]
    else:
        count, last = plan.timing.between(progress.until, now)
        assert last is not None
        times = [] if plan.missed == "skip" and now - last > LATE_S else [last]
        progress.until = last
    if plan.overlap == "skip" and not progress.lane:
        if progress.last is not None and family.status_of(root, progress.last) in _UNDER_WAY:
            times = []
        elif len(times) > 1:  # missed ones follow one another, so that none is an overlap
            progress.lane = f"{name}@{timing.stamp(times[0])}"
    for due in times:
        progress.last = fire(root, name, plan, timing.stamp(due), progress.lane)
    progress.fired += len(times)
    progress.skipped += count - len(times)
    if (next_due(row) or now + 1) > now:
        progress.lane = None


def fire(root: Root, name: str, plan: Plan, when: str, lane: str | None = None) -> str:
    job = msgspec.convert(plan.job, r.Stage)
    job.lane = f"{name}@" if plan.overlap == "queue" else lane
    arguments = {key: Encoded(*each) for key, each in plan.arguments.items()}
    staging.Prepared(root, f"{name}@{when}", job, arguments, plan.delay_s).stage()
    return f"{name}@{when}"
