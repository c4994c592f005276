"""`fork`."""

import click

from castore.cli import common, output, typed
from castore.errors import UsageError
from castore.storage.content.reading import Reader
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.text import command
from castore.threads import checkpoints


def _read(root: Root, log: Log, at: str | None, edits: tuple[str, ...]) -> dict[str, object]:
    reader, start = Reader(log, root.values), checkpoints.find(log, at)
    keys, changed = checkpoints.entries(log, start), dict[str, object]()
    for key, text in (common.split_pair(each, "--edit") for each in edits):
        if key in keys:
            changed[key] = typed.edit(text, checkpoints.view(reader, start, [key])[key], key)
        elif key.endswith(":"):
            changed[key[:-1].rstrip()] = typed.parse_json(text, key[:-1])
        elif twin := next((each for each in keys if each.lower() == key.strip().lower()), None):
            raise UsageError(
                f"that checkpoint has {twin!r}, and no {key!r}",
                hint=f"edit {twin!r}; or to add the other, write {key}:=JSON",
            )
        else:
            changed[key] = typed.guess(text, key)
    return changed


@click.command()
@common.thread_argument
@click.argument("new")
@common.at_option
@click.option(
    "--edit",
    "edits",
    metavar="KEY=VALUE",
    multiple=True,
    help="Read as the old value's type. KEY:=JSON gives another.",
)
@click.option("--label", default="", help="What the fork is for.")
@common.json_option
def fork(
    thread: str, new: str, at: str | None, edits: tuple[str, ...], label: str, as_json: bool
) -> None:
    """Start a new thread from a checkpoint, leaving the parent as it is."""
    store = common.open_store()
    changed = common.with_thread(
        store._root, thread, lambda log: _read(store._root, log, at, edits)
    )
    about = store.thread(thread).fork(new, at, changed, label).info()
    start = (
        f"; `{output.runnable(command('retry', new))}` starts it" if about.status == "held" else ""
    )
    data = {"thread": new, "status": about.status, "parent": thread, "op": about.op}
    output.result(as_json, data, f"forked {thread!r} at {about.op} as {new!r}{start}")
