"""`ls`."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import click

from castore import units
from castore.cli import choosing, common, output
from castore.errors import Damaged
from castore.system import clock
from castore.text import shorten
from castore.threads import listing
from castore.threads.query import Query
from castore.views import diagnosis
from castore.views.diagnosis import ThreadInfo


@click.command()
@click.argument("pattern", required=False, shell_complete=common.complete_thread)
@choosing.options
@click.option(
    "--since", metavar="AGE", callback=common.duration, help="Only if written that lately."
)
@click.option(
    "--order", type=click.Choice(listing.ORDERS), default="name", help="-updated is newest first."
)
@click.option("--limit", type=click.IntRange(1), help="List a page of so many.")
@click.option("--cursor", metavar="TEXT", help="Go on where an earlier page ended.")
@common.json_option
def ls(
    pattern: str | None,
    since: float | None,
    order: str,
    limit: int | None,
    cursor: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """List the threads, each with its status."""
    root, now = common.open_root(), clock.now()
    query = Query.of(**choosing.given(options | {"match": options["match"] or pattern}))
    query = replace(query, since=None if since is None else now - since)
    damaged: dict[str, Damaged] = {}

    describe = partial(diagnosis.info, root)
    found: Iterable[ThreadInfo]
    if (order, limit, cursor) == ("name", None, None):  # printed as they are read
        found = listing.find(root, query, describe, damaged.__setitem__)
    else:
        how: dict[str, Any] = {"order": order, "limit": limit, "cursor": cursor}
        found = listing.page(root, query, describe, on_damage=damaged.__setitem__, **how)
        cursor = found.cursor
    if as_json:
        for about in found:
            output.say_json(asdict(about) | ({"cursor": cursor} if limit else {}))
        for name, error in damaged.items():
            output.say_json({"thread": name, "status": "damaged", "cause": error.message})
    else:
        _print([_row(about, now) for about in found], damaged)
        if cursor:
            output.say(f"there are more: add --cursor {cursor}")
    for error in damaged.values():
        output.complain(error)
    if damaged:
        raise SystemExit(1)


def _print(rows: list[list[str]], damaged: Iterable[str]) -> None:
    rows += [[output.paint(name), output.status("damaged"), *[""] * 5] for name in damaged]
    table = [["THREAD", "STATUS", "OP", "WRITTEN", "HANDLER", "LABELS", ""], *rows]
    if not any(row[5] for row in rows):
        table = [[*row[:5], row[6]] for row in table]
    if rows:
        output.page(output.table(table[0], table[1:], [2]))


def _row(about: ThreadInfo, now: float) -> list[str]:
    age_s = max(0, now - about.updated.timestamp())
    return [
        output.paint(about.thread),
        output.status(about.status),
        str(about.op),
        f"{age_s:.0f} s ago" if age_s < 120 else f"{units.show_duration(age_s)} ago",
        output.paint(about.path or "-"),
        output.paint(shorten(choosing.show_labels(about.labels), 48)),
        output.paint(shorten(about.cause.partition("\n")[0], 70)),
    ]
