"""The latency ledger: what each step costs to do, and what it costs to record."""

from dataclasses import dataclass

from castore.schema import records as r
from castore.storage.log.manifest import Log


@dataclass
class Timing:
    """`costly` marks a step that takes longer to record than to do again."""

    step: str
    calls: int = 0
    work_s: float = 0.0
    checkpoint_s: float = 0.0
    bytes: int = 0
    costly: bool = False


def ledger(log: Log) -> list[Timing]:
    """A record can't hold the time it took to write, so the next one does."""
    rows: dict[str, Timing] = {}
    by_op: dict[int, Timing] = {}
    last: r.Step | None = None
    for record in log.records():
        if last:
            rows[last.name].bytes += record.at - last.at
        last = record if isinstance(record, r.Step) and not record.by else None
        if last:
            row = by_op[last.op] = rows.setdefault(last.name, Timing(last.name))
            row.calls += 1
            row.work_s += last.work_s
            row.bytes += last.stored
        for op, spent_s in record.spent.items():
            if op in by_op:
                by_op.pop(op).checkpoint_s += spent_s
    if last:
        rows[last.name].bytes += log.end - last.at
    for row in rows.values():
        row.costly = row.checkpoint_s > row.work_s
        row.work_s, row.checkpoint_s = round(row.work_s, 6), round(row.checkpoint_s, 6)
    return sorted(rows.values(), key=lambda row: -row.work_s - row.checkpoint_s)
