"""Plain threads: a caller's own saves, each of which holds the whole state."""

from castore.schema.common import ThreadState, own
from castore.schema.envelope import Record, Time


class Save(Record, tag="save"):
    pin: str | None = None
    ages: dict[str, tuple[Time, float]] = {}


def fold(state: ThreadState, record: Save, before: ThreadState) -> None:
    state.shape, state.head = "plain", record.at
    state.checkpoints += 1
    if record.pin is not None:
        own(state, before, "pins")[record.pin] = record.op


RECORDS = (Save,)
