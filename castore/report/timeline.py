"""One thread's section of the report."""

from collections.abc import Iterator, Sequence
from itertools import islice

from castore import units
from castore.report.markup import Child, Markup, badge, table, tag
from castore.schema import records as r
from castore.storage.content.reading import Reader
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.threads import checkpoints
from castore.values import inert
from castore.views import diagnosis, rendering, timeline, timing
from castore.views.diffing import Change
from castore.views.events import Event, events

_EVENTS_MAX = 200
_CHANGES_MAX = 12
_SPANS_MAX = 150
_DIFFED_MAX_BYTES = 16 * 2**20


def anchor(log: Log) -> str:
    return f"thread-{log.header.id}"


def section(root: Root, log: Log, forks: Sequence[r.Header]) -> Markup:
    about, reader = diagnosis.info(root, log), Reader(log, root.values)
    recent = list(islice(events(log, log.backwards()), _EVENTS_MAX + 1))
    rows = [
        row
        for record, event in reversed(recent[:_EVENTS_MAX])
        for row in (_row(reader, record, event), *_fork_rows(event, forks))
    ]
    more = f"Only the latest {_EVENTS_MAX} events are shown; castore log has them all."
    return tag(
        "section",
        tag("h3", about.thread, " ", badge(about.status)),
        tag("p", " · ".join(filter(None, [about.path, about.folder])), class_="faint"),
        _strip(log),
        tag("p", more, class_="faint") if len(recent) > _EVENTS_MAX else None,
        table(["Op", "Time (UTC)", "Event", ""], rows, "events"),
        _ledger(log),
        class_="card",
        id=anchor(log),
    )


def _strip(log: Log) -> Child:
    """The thread's life as a bar: how long it spent in each status."""
    spans = timeline.life(log, _SPANS_MAX)
    totals = timeline.totals(spans)
    whole_s = sum(totals.values()) or 1
    bars = (
        tag(
            "span",
            class_=state,
            style=f"flex-grow:{1000 * s / whole_s:.1f}",
            title=f"{state}, {units.show_duration(s)}",
        )
        for state, s in spans
    )
    legend = (
        tag("span", f"■ {state} {units.show_duration(s)}", class_=state)
        for state, s in totals.items()
    )
    return [tag("div", bars, class_="strip"), tag("p", legend, class_="legend")] if spans else None


def _row(reader: Reader, record: r.Record, event: Event) -> list[Child]:
    who = ": ".join(filter(None, [event.by and f"by {event.by}", event.why]))
    trace = tag("details", tag("summary", "traceback"), tag("pre", event.traceback))
    changes = list(islice(_changes(reader, record), _CHANGES_MAX + 1)) if event.checkpoint else []
    lines = [tag("pre", rendering.change_line(c, 160), class_=c.change) for c in changes]
    return [
        event.op if event.checkpoint else "",
        tag("span", units.show_time(event.time.timestamp())[:-1], class_="faint"),
        tag("b", event.kind, class_=event.kind),
        [
            tag("code", event.name, " ") if event.name else None,
            [tag("span", pin, class_="badge") for pin in event.pins],
            tag("span", " ", " · ".join(filter(None, [event.summary, who]))),
            trace if event.traceback else None,
            lines[:_CHANGES_MAX],
            tag("p", "… castore diff has the rest", class_="faint")
            if lines[_CHANGES_MAX:]
            else None,
        ],
    ]


def _changes(reader: Reader, record: r.Record) -> Iterator[Change]:
    sizes = {key: reader.locate(record, key).size for key in record.values}
    if sum(sizes.values()) > _DIFFED_MAX_BYTES:
        for key in (key for key, value in record.values.items() if value.same is None):
            yield Change(key, "added", new={"$": units.show_size(sizes[key])})
    elif isinstance(record, r.Save | r.Node):
        yield from checkpoints.diff(
            reader, checkpoints.previous(reader.log, record), reader, record
        )
    else:
        for key in record.values:
            yield Change(key, "added", new=inert.view(reader, reader.locate(record, key)))


def _fork_rows(event: Event, forks: Sequence[r.Header]) -> Iterator[list[Child]]:
    for fork in forks:
        if fork.origin and event.checkpoint and fork.origin.op == event.op:
            when = tag("span", units.show_time(fork.time)[:-1], class_="faint")
            yield [
                "",
                when,
                tag("b", "↳ fork"),
                [tag("code", fork.full_name), " ", fork.origin.label],
            ]


def _ledger(log: Log) -> Child:
    rows: list[list[Child]] = [
        [
            tag("code", row.step),
            f"{row.calls:,}",
            units.show_duration(row.work_s),
            units.show_duration(row.checkpoint_s),
            units.show_size(row.bytes),
            tag("span", "costs more to record than to redo", class_="changed")
            if row.costly
            else "",
        ]
        for row in timing.ledger(log)
    ]
    head = ["Step", "Calls", "Work", "Checkpointing", "Stored", ""]
    return [tag("h4", "Latency ledger"), table(head, rows, "ledger")] if rows else None
