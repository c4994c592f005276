"""A thread's page: why it stands where it does, and a tab for each way to look at it."""

from collections.abc import Callable
from itertools import islice

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from castore.errors import Damaged, NotFound
from castore.schema import records as r
from castore.storage.content.reading import Reader
from castore.storage.log.manifest import Log
from castore.text import to_json
from castore.threads import checkpoints, kind, ranking
from castore.ui import charts
from castore.ui.console import Console
from castore.ui.templating import Address
from castore.views import chats, curves, diagnosis, rendering, streams, timeline
from castore.views.events import events
from castore.views.questions import open_questions

Values = dict[str, object]

_EVENTS = 100
_SPELLS = 60
_CHOICES = 100
_KEYS = 40
_CHANGES = 200
_CHUNKS = 2000
_MESSAGES = 100
_POINTS = 240
_PLOTS = 24
_OPENED_MAX_BYTES = 2**20  # a larger value is read only when someone asks for it


def thread(console: Console, request: Request) -> Response:
    root, here = console.root, Address(request)
    tab = request.path_params.get("tab", "timeline")
    if tab not in _TABS:
        raise HTTPException(404)

    def read(log: Log) -> Values:
        about = diagnosis.info(root, log)
        found: Values = {
            "about": about,
            "finished": about.status in r.FINISHED,
            "queued": len(log.state.queue),
            "origin": log.header.origin,
            "questions": open_questions(root, log, as_json=True),
            "tabs": _tabs_of(log),
        }
        try:
            return found | {"problem": None} | _TABS[tab](console, log, here)
        except (Damaged, NotFound) as error:  # its other tabs may still have something to show
            return found | {"problem": error}

    found = console.with_thread(request.path_params["impulse"], read)
    template = "thread" if found["problem"] else f"tabs/{tab}"
    return console.page(request, template, tab=tab, **found)


def _tabs_of(log: Log) -> list[str]:
    try:
        head = checkpoints.head(log)
        has = {
            "chat": head and chats.chat(log, head)[1],
            "stream": log.state.chunks,
            "metrics": curves.has_metrics(log),
            "values": head,
            "changes": head,
        }
    except Damaged:
        has = {"values": True}
    return ["timeline", *(tab for tab, found in has.items() if found)]


def _timeline(console: Console, log: Log, here: Address) -> Values:
    before = (here.number("op"), here.number("before")) if here.get("before") else None
    spans = list(islice(timeline.spans(console.root, log, before), _EVENTS + 1))
    shown = spans[:_EVENTS][::-1]
    spells = timeline.life(log, _SPELLS) if log.state.job else []
    return {
        "rows": list(zip(shown, charts.waterfall(shown), strict=True)),
        "earlier": shown[0] if spans[_EVENTS:] else None,
        "spells": list(zip(spells, charts.strip(spells), strict=True)),
        "totals": timeline.totals(spells),
    }


def _choices(log: Log, *chosen: r.Record | None) -> list[object]:
    """The checkpoints for a menu: the latest ones, the pinned ones and those now chosen."""
    records = [*islice(kind.newest_first(log), _CHOICES), *filter(None, chosen)]
    listed = {each.op for each in records}
    pinned = [op for op in log.state.pins.values() if op not in listed][:_CHOICES]
    by_op = {each.op: each for each in [*records, *(checkpoints.find(log, op) for op in pinned)]}
    return [event for _, event in events(log, (by_op[op] for op in sorted(by_op, reverse=True)))]


def _values(console: Console, log: Log, here: Address) -> Values:
    record, reader = checkpoints.find(log, here.get("at") or None), Reader(log)
    entries, keys = checkpoints.entries(log, record), _keys(log, record)
    is_one = bool(here.get("key"))
    start = here.number("key" if is_one else "from")
    rows = []
    for number, key in enumerate(keys[start : start + (1 if is_one else _KEYS)], start):
        size = reader.locate(*entries[key]).size if key in entries else None
        is_open = is_one or (size or 0) <= _OPENED_MAX_BYTES
        view = checkpoints.view(reader, record, [key])[key] if is_open else None
        rows.append({"number": number, "key": key, "size": size, "open": is_open, "view": view})
    paging = {"start": start, "size": _KEYS, "total": len(keys)}
    return {"record": record, "choices": _choices(log, record), "rows": rows, **paging}


def download(console: Console, request: Request) -> Response:
    """Keys go by their number, as threads go by their folder: an address can't hold any text."""
    here = Address(request)

    def read(log: Log) -> str:
        record = checkpoints.find(log, here.get("at") or None)
        keys = _keys(log, record)[here.number("key") :][:1]
        if not keys:
            raise NotFound("that checkpoint has no such key", hint="choose one under Values")
        return to_json(checkpoints.view(Reader(log), record, keys)[keys[0]], indent=2)

    text = console.with_thread(request.path_params["impulse"], read)
    headers = {"Content-Disposition": 'attachment; filename="value.json"'}
    return Response(f"{text}\n", headers=headers, media_type="application/json")


def _keys(log: Log, record: r.Record) -> list[str]:
    rebuilt = record.rebuilt if isinstance(record, r.Node) else []
    return list(dict.fromkeys([*checkpoints.entries(log, record), *rebuilt]))


def _changes(console: Console, log: Log, here: Address) -> Values:
    after = checkpoints.find(log, here.get("new") or None)

    def compare(theirs: Log) -> Values:
        is_usual = theirs is log and not here.get("old")
        before = (
            checkpoints.previous(log, after)
            if is_usual
            else checkpoints.find(theirs, here.get("old") or None)
        )
        found = checkpoints.diff(Reader(theirs), before, Reader(log), after)
        changes = [rendering.from_difference(each) for each in islice(found, _CHANGES + 1)]
        return {
            "changes": changes[:_CHANGES],
            "more": bool(changes[_CHANGES:]),
            "before": before,
            "after": after,
            "against": None if theirs is log else theirs.name,
            "old_choices": _choices(theirs, before),
            "new_choices": _choices(log, after),
        }

    against = here.get("against")
    return console.with_thread(against, compare) if against else compare(log)


def _stream(console: Console, log: Log, here: Address) -> Values:
    passages = streams.latest(log, _CHUNKS)
    return {"passages": passages, "hidden": max(0, log.state.chunks - _CHUNKS)}


def _chat(console: Console, log: Log, here: Address) -> Values:
    record = checkpoints.find(log, here.get("at") or None)
    key, messages = chats.chat(log, record)
    stop = min(len(messages), here.number("before") or len(messages))
    start = max(0, stop - _MESSAGES)
    shown = {"key": key, "messages": messages[start:stop], "start": start}
    return {"record": record, "choices": _choices(log, record), **shown}


def _metrics(console: Console, log: Log, here: Address) -> Values:
    found, start = curves.curves(log, _POINTS), here.number("from")
    return {
        "plots": [charts.plot(each) for each in found[start : start + _PLOTS]],
        "best": next(iter(ranking.ranks(log)), None),
        "start": start,
        "size": _PLOTS,
        "total": len(found),
    }


_TABS: dict[str, Callable[[Console, Log, Address], Values]] = {
    "timeline": _timeline,
    "chat": _chat,
    "stream": _stream,
    "metrics": _metrics,
    "values": _values,
    "changes": _changes,
}
