"""Plain threads: a caller's own saves, each of which holds the whole state."""

from typing import Literal

from msgspec import Struct

from castore.schema.common import ThreadState, own
from castore.schema.envelope import Count, Record, Time

Metric = int | float | Literal["nan", "inf", "-inf"]


class Rule(Struct, frozen=True):
    """Which checkpoints are a thread's best."""

    metric: str
    count: Count
    mode: Literal["min", "max"]


class Save(Record, tag="save"):
    pin: str | None = None
    ages: dict[str, tuple[Time, float]] = {}
    metrics: dict[str, Metric] = {}
    best: Rule | None = None


def fold(state: ThreadState, record: Save, before: ThreadState) -> None:
    state.shape, state.head = "plain", record.at
    state.checkpoints += 1
    if record.pin is not None:
        own(state, before, "pins")[record.pin] = record.op


RECORDS = (Save,)
