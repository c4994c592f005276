"""The pages about the whole store."""

from starlette.requests import Request
from starlette.responses import Response

from castore.errors import UsageError
from castore.heartbeat import presence
from castore.runs import limits
from castore.schema import records as r
from castore.storage.layout import impulse_of, name_link
from castore.store import Store
from castore.ui import finder
from castore.ui.console import Console
from castore.ui.templating import Address
from castore.views import lineage

_PAGE_ROWS = 50


def overview(console: Console, request: Request) -> Response:
    now, daemons = console.attention.get(), presence.daemons(console.root)
    age_s = console.attention.age_s
    return console.page(request, "overview", now=now, daemons=daemons, age_s=age_s)


def group(console: Console, request: Request) -> Response:
    now, key = console.attention.get(), request.path_params["key"]
    found, start = now and now.groups.get(key), Address(request).number("from")
    return console.page(
        request, "group", now=now, key=key, group=found, start=start, size=_PAGE_ROWS
    )


def threads(console: Console, request: Request) -> Response:
    found, problem = None, None
    try:
        found = console.finder.page(Address(request), _PAGE_ROWS)
    except UsageError as error:  # half typed, as likely as not
        problem = error
    choices = {"statuses": r.STATUSES, "orders": finder.ORDERS}
    return console.page(request, "threads", found=found, problem=problem, **choices)


def schedules(console: Console, request: Request) -> Response:
    root, start = console.root, Address(request).number("from")
    found = Store._on(root).schedules()
    rows = [
        (each, each.last_thread and lineage.branch(root, each.last_thread, depth=None))
        for each in found[start : start + _PAGE_ROWS]
    ]
    paging = {"start": start, "size": _PAGE_ROWS, "total": len(found)}
    return console.page(request, "schedules", rows=rows, daemons=presence.daemons(root), **paging)


def capacity(console: Console, request: Request) -> Response:
    root, start = console.root, Address(request).number("from")
    found = {"limits": limits.usage(root), "daemons": presence.daemons(root)}
    return console.page(request, "capacity", start=start, size=_PAGE_ROWS, **found)


def disk(console: Console, request: Request) -> Response:
    report, start = console.disk.get(), Address(request).number("from")
    # What castore keeps for itself is measured too, but is no thread to link to.
    names = (each.thread or "" for each in report.threads[start:][:_PAGE_ROWS]) if report else ()
    users = {name for name in names if console.root.dir.stat(name_link(impulse_of(name)))}
    found = {"report": report, "users": users, "age_s": console.disk.age_s}
    return console.page(request, "disk", start=start, size=_PAGE_ROWS, **found)
