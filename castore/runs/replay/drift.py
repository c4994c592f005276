"""Noticing that the code no longer fits its records, before any work is done twice."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from castore.runs.replay import identities
from castore.runs.replay.slots import FRESH, SEND, SHARERS, SPAWN, scope_of
from castore.schema import records as r
from castore.text import command, quoted

if TYPE_CHECKING:
    from castore.runs.replay.run import Run


class Landmarks:
    """Where earlier attempts made their calls."""

    def __init__(self, recorded: Mapping[str, r.Step | r.Ask]) -> None:
        self.before_gate = _task_calls_before_a_gate(recorded.values())
        self.by_call = {(each.name, each.digest): slot for slot, each in recorded.items()}


def check_names(run: "Run") -> None:
    """A renamed step must stop the run before its work is done again under the new name."""
    _check_sharers(run)
    for record in run.unused():
        defined = record.name in identities.defined or record.name.startswith((FRESH, SPAWN, SEND))
        if isinstance(record, r.Step) and not defined:
            what = f"recorded the step {record.name!r}, which the code no longer has"
            raise run.diverged(what, record.slot)
    run.has_checked_names = True


def _check_sharers(run: "Run") -> None:
    """A step must not run again if another's record holds a part of its changes."""
    for slot in run.with_sharers:
        for other in run.load(partial(run.recorded.__getitem__, slot), SHARERS):
            if other not in run.recorded:
                again = command("retry", run.name, f"--step {quoted(slot)}")
                raise run.diverged(
                    f"can't be resumed past {slot!r}: an argument that {other!r} also had "
                    "was changed, by one of the two, and that step did not end",
                    slot,
                    f"have the steps return what they change; `{again}` runs it again",
                )


def check_not_moved(run: "Run", name: str, digest: str, slot: str) -> None:
    """Nor may a recorded call that the code has moved into or out of a map or a task."""
    old = run.landmarks.by_call.get((name, digest), slot)
    if (
        old != slot
        and slot not in run.discarded
        and _family(old) != _family(slot)
        and old not in run.used
        and _family(old) not in run.used
    ):
        raise run.diverged(f"recorded {old!r}, which the code now calls as {slot!r}", old)
    is_new = "@" in slot and slot not in run.discarded
    earlier = run.landmarks.before_gate.get((scope_of(slot), name), []) if is_new else []
    while earlier and earlier[-1] in run.used:
        earlier.pop()
    if earlier:
        what = f"recorded {name!r} with other arguments than a task has now"
        raise run.diverged(what, earlier[-1])


def check_all_used(run: "Run") -> None:
    for record in run.unused():
        if run.timer_counts and _is_a_bare_threads(record):
            continue  # a timeout may ring before the thread that it gives up on has started
        what = "step" if isinstance(record, r.Step) else "gate"
        raise run.diverged(
            f"recorded the {what} {record.slot!r}, which the code no longer reaches", record.slot
        )


def _is_a_bare_threads(record: r.Call) -> bool:
    is_sync = isinstance(record, r.Step) and not record.awaited
    return is_sync and record.turn > 0 and "@" in record.slot.rpartition("/")[2]


def _family(slot: str) -> str:
    """The outermost map that a slot is in; else whether it is a task's or the handler's own."""
    return slot.partition("/")[0] if "/" in slot else "@" * ("@" in slot)


def _task_calls_before_a_gate(records: Iterable[r.Call]) -> dict[tuple[str, str], list[str]]:
    """Tasks' calls go by their arguments, so changed arguments look like a new call. But where
    the handler itself went on to a gate, every call that its tasks made before that is known."""
    found: dict[tuple[str, str], list[str]] = {}
    since_gate: dict[str, list[r.Call]] = {}
    for record in records:
        scope = scope_of(record.slot)
        if "@" in record.slot.removeprefix(scope):
            since_gate.setdefault(scope, []).append(record)
        elif isinstance(record, r.Ask):
            for call in since_gate.pop(scope, ()):
                found.setdefault((scope, call.name), []).append(call.slot)
    return found
