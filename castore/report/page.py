"""The whole page: health, stuck work, the threads, and some of their timelines."""

from collections.abc import Sequence
from importlib.resources import files

from castore import units
from castore.errors import Damaged
from castore.report import timeline
from castore.report.markup import Child, Markup, badge, table, tag
from castore.storage import access
from castore.storage.root import Root
from castore.system import clock
from castore.threads import forks, listing
from castore.views import diagnosis, triage
from castore.views.diagnosis import ThreadInfo
from castore.views.health import Health, health

_LISTED_MAX = 500
_TIMELINES_MAX = 10
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    """content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render(root: Root, names: Sequence[str] = ()) -> str:
    """With no names, stuck and recent threads get the timelines."""
    now = health(root)
    found = listing.select(
        root,
        None,
        None,
        lambda log: (diagnosis.info(root, log), timeline.anchor(log)),
        lambda *_: None,
    )
    stuck = {each.thread for each in now.stuck}
    threads = sorted(found, key=lambda row: (row[0].thread in stuck, row[0].updated), reverse=True)
    chosen = list(dict.fromkeys(names)) or [about.thread for about, _ in threads[:_TIMELINES_MAX]]
    links = {about.thread: anchor for about, anchor in threads if about.thread in chosen}
    by_name = {about.thread: about for about, _ in threads}
    family = forks.family(root)

    def section(name: str) -> Markup:
        try:
            return access.existing(
                root, name, lambda log: timeline.section(root, log, family.get(log.header.id, ()))
            )
        except Damaged as error:
            return tag(
                "section",
                tag("h3", name, " ", badge("damaged")),
                tag("pre", str(error)),
                class_="card",
            )

    body: list[Child] = [
        _summary(now),
        tag("h2", "Needs attention") if now.stuck else None,
        [_stuck(each, by_name, links) for each in triage.groups(now.stuck)[:_LISTED_MAX]],
        tag("h2", "Threads"),
        _threads([about for about, _ in threads], links),
        tag("h2", "Timelines") if chosen else None,
        map(section, chosen),
    ]
    style = Markup(files("castore.report").joinpath("style.css").read_text())
    head = tag("head", _HEAD, tag("title", f"castore: {now.root}"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _summary(now: Health) -> Child:
    age_s = now.last_beat_age_s
    beat = "no beat yet" if age_s is None else f"last beat {units.show_duration(age_s)} before"
    counts = now.counts | {"damaged": now.damaged}
    tiles = [
        tag("div", tag("b", f"{n:,}", class_=name), name, class_="tile")
        for name, n in counts.items()
        if n
    ]
    tiles.append(tag("div", tag("b", f"{now.archived:,}"), "in history", class_="tile"))
    return [
        tag("h1", "castore report"),
        tag("p", f"{now.root} · {units.show_time(clock.now())} · {beat}", class_="faint"),
        [tag("p", warning, class_="failed") for warning in now.warnings],
        tag("div", tiles, class_="tiles"),
    ]


def _name(thread: str, links: dict[str, str]) -> Child:
    return tag("a", thread, href=f"#{links[thread]}") if thread in links else thread


def _stuck(group: triage.Group, by_name: dict[str, ThreadInfo], links: dict[str, str]) -> Markup:
    """The oldest of a group in full, and the names of the others."""
    each, *others = group.members
    about = by_name.get(each.thread)
    trace = about.traceback if about else ""
    alike = [[" ", _name(other.thread, links)] for other in others[:_LISTED_MAX]]
    return tag(
        "div",
        tag("h3", _name(each.thread, links), " ", badge(each.status)),
        tag("p", each.cause, [" in ", tag("code", about.step)] if about and about.step else None),
        tag("details", tag("summary", "traceback"), tag("pre", trace)) if trace else None,
        tag("p", tag("code", each.fix, class_="fix")),
        tag("details", tag("summary", f"{len(others):,} more like it"), alike) if others else None,
        tag("p", tag("code", group.command.line(), class_="fix")) if group.command else None,
        class_="card",
    )


def _threads(threads: list[ThreadInfo], links: dict[str, str]) -> Markup:
    rows: list[list[Child]] = [
        [
            _name(t.thread, links),
            badge(t.status),
            t.op,
            units.show_time(t.updated.timestamp())[:-1],
            t.path,
        ]
        for t in threads[:_LISTED_MAX]
    ]
    more = f"… and {len(threads) - _LISTED_MAX:,} older ones; castore ls has them all."
    return tag(
        "div",
        table(["Thread", "Status", "Op", "Written (UTC)", "Handler"], rows, "threads")
        if rows
        else "None yet.",
        tag("p", more, class_="faint") if len(threads) > _LISTED_MAX else None,
        class_="card",
    )
