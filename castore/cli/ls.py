"""`ls`."""

from dataclasses import asdict
from fnmatch import fnmatchcase

import click

from castore import units
from castore.cli import common, output
from castore.errors import Damaged
from castore.system import clock
from castore.text import shorten
from castore.threads import listing
from castore.views import diagnosis
from castore.views.diagnosis import ThreadInfo


@click.command()
@click.argument("pattern", required=False, shell_complete=common.complete_thread)
@common.status_option
@common.match_option
@click.option("--path", metavar="PATTERN", help="Only runs of handlers whose path fits.")
@click.option(
    "--since", metavar="AGE", callback=common.duration, help="Only if written that lately."
)
@common.json_option
def ls(
    pattern: str | None,
    statuses: list[str] | None,
    match: str | None,
    path: str | None,
    since: float | None,
    as_json: bool,
) -> None:
    """List the threads, each with its status."""
    root, now = common.open_root(), clock.now()
    damaged: dict[str, Damaged] = {}
    found = (
        about
        for about in listing.select(
            root,
            statuses,
            match or pattern,
            lambda log: diagnosis.info(root, log),
            damaged.__setitem__,
        )
        if (path is None or fnmatchcase(about.path, path))
        and (since is None or now - about.updated.timestamp() <= since)
    )
    if as_json:
        for about in found:
            output.say_json(asdict(about))
        for name, error in damaged.items():
            output.say_json({"thread": name, "status": "damaged", "cause": error.message})
    else:
        rows = [_row(about, now) for about in found]
        rows += [[output.paint(name), output.status("damaged"), "", "", "", ""] for name in damaged]
        if rows:
            output.page(
                output.table(["THREAD", "STATUS", "OP", "WRITTEN", "HANDLER", ""], rows, [2])
            )
    for error in damaged.values():
        output.complain(error)
    if damaged:
        raise SystemExit(1)


def _row(about: ThreadInfo, now: float) -> list[str]:
    age_s = max(0, now - about.updated.timestamp())
    return [
        output.paint(about.thread),
        output.status(about.status),
        str(about.op),
        f"{age_s:.0f} s ago" if age_s < 120 else f"{units.show_duration(age_s)} ago",
        output.paint(about.path or "-"),
        output.paint(shorten(about.cause.partition("\n")[0], 70)),
    ]
