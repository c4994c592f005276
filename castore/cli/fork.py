"""`fork`."""

import click

from castore.cli import common, output
from castore.text import command


@click.command()
@common.thread_argument
@click.argument("new")
@common.at_option
@click.option("--edit", "edits", metavar="KEY=VALUE", multiple=True, help="JSON, or else text.")
@click.option("--label", default="", help="What the fork is for.")
@common.json_option
def fork(
    thread: str, new: str, at: str | None, edits: tuple[str, ...], label: str, as_json: bool
) -> None:
    """Start a new thread from a checkpoint, leaving the parent as it is."""
    changed = dict(common.pairs(edits, "--edit"))
    about = common.open_store().thread(thread).fork(new, at, changed, label).info()
    start = (
        f"; `{output.runnable(command('retry', new))}` starts it" if about.status == "held" else ""
    )
    data = {"thread": new, "status": about.status, "parent": thread, "op": about.op}
    output.result(as_json, data, f"forked {thread!r} at {about.op} as {new!r}{start}")
