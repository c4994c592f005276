"""How each record changes a thread's state."""

from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from castore.schema import records as r
from castore.schema.records import Record, State

V = TypeVar("V")

_UPKEEP = (r.Move, r.Pruned, r.Notified)  # these do not make a thread any younger


def fold(before: State, record: Record, length: int) -> State:
    """The state after a record of `length` bytes. `before` is left as it was, for its readers."""
    kind = type(record)
    if kind is r.Summary or kind is r.Seal:
        return before
    state = replace(before, size=before.size + length + record.stored)
    if record.op > state.op:
        state.op = record.op
    if kind not in _UPKEEP:
        state.time = record.time
    if record.status:
        _change_status(state, record, record.status)
    if isinstance(record, (r.Node, r.Writes)):
        _fold_graph(state, record)
    elif isinstance(record, r.Call):
        _fold_call(state, record)
    else:
        _fold_other(state, record)
    return state


def _change_status(state: State, record: Record, status: r.Status) -> None:
    if status != state.status:
        state.notified = False
    state.status, state.due = status, record.due
    if status in ("failed", "stalled"):
        if state.failing_since is None:
            state.failing_since = record.time
    elif status not in ("running", "unresolved"):
        state.failing_since = None
    if status in r.FINISHED:
        state.outcome, state.asked, state.unsettled = record.at, {}, {}
    if status in ("failed", "stalled", "held"):
        if not (isinstance(record, r.Stall) and state.cause):
            state.cause = record.at
    elif status not in ("running", "unresolved"):
        state.cause = 0


def _fold_graph(state: State, record: r.Node | r.Writes) -> None:
    """`writes` is complete for each id in it: the head, and ids above any that was put."""
    state.shape = "graph"
    if record.status:  # the graph was driven without its handler, past any question of that
        state.asked = {}
    if isinstance(record, r.Writes):
        if not record.ns and (record.id in state.writes or record.id > state.top):
            state.writes = {
                **state.writes,
                record.id: [*state.writes.get(record.id, ()), record.at],
            }
    elif not record.ns:
        known = record.id > state.top
        early = state.writes.get(record.id, [])
        state.top = max(state.top, record.id)
        state.writes = {id: at for id, at in state.writes.items() if id > state.top}
        if not record.again and not record.hidden:
            state.head = record.at
            state.checkpoints += 1
            if known:
                state.writes[record.id] = early


def _fold_call(state: State, record: r.Call) -> None:
    match record:
        case r.Step():
            state.failing_since = None  # the run is getting somewhere
            state.failures = 0 if record.by else state.failures
            state.unsettled = _without(state.unsettled, record.slot)
        case r.Intent(once=True):
            state.unsettled = {**state.unsettled, record.slot: record.at}
        case r.Ask():
            state.asked = {**state.asked, record.slot: record.at}
        case r.Answer():
            state.asked = _without(state.asked, record.slot)


def _fold_other(state: State, record: Record) -> None:
    match record:
        case r.Save():
            state.shape, state.head = "plain", record.at
            state.checkpoints += 1
            if record.pin is not None:
                state.pins = {**state.pins, record.pin: record.op}
        case r.Pin(target=None):
            state.pins = _without(state.pins, record.name)
        case r.Pin(target=int(target)):
            state.pins = {**state.pins, record.name: target}
        case r.Stage():
            state.asked = {} if state.shape == "graph" else state.asked
            state.shape = state.shape or "run"
            state.path, state.job, state.failures, state.outcome = record.path, record.at, 0, 0
        case r.Attempt():
            state.attempt = record.number
        case r.Fail():
            state.failures += 1
        case r.Retried():
            state.failures = 0
            state.unsettled = _without(state.unsettled, *record.forget)
            state.asked = _without(state.asked, *record.forget)
        case r.Break():
            state.epoch = record.epoch
        case r.Notified():
            state.notified = True
        case r.Move():
            state.shelf = record.to
            if record.to == "agenda":
                state.link = record.link
        case r.Pruned():
            state.pruned_size = state.size


def _without(mapping: Mapping[str, V], *keys: str) -> dict[str, V]:
    return {key: value for key, value in mapping.items() if key not in keys} if mapping else {}
