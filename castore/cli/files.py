"""`save` and `extract`."""

import click

from castore.cli import common, output
from castore.errors import UsageError
from castore.text import count


@click.command()
@common.thread_argument
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--pin", help="Name this checkpoint, and keep it from retention.")
@click.option("--keep-last", type=click.IntRange(1), help="Drop checkpoints older than the last N.")
@click.option("--dereference", is_flag=True, help="Save what each symlink leads to, in its place.")
@common.json_option
def save(
    thread: str,
    paths: tuple[str, ...],
    pin: str | None,
    keep_last: int | None,
    dereference: bool,
    as_json: bool,
) -> None:
    """Save files and folders as a thread's next checkpoint."""
    handle = common.open_store(create=True).thread(thread, keep_last=keep_last)
    with output.progress("saving") as advance:
        checkpoint = handle.save_files(*paths, pin=pin, progress=advance, dereference=dereference)
    files = len(checkpoint.keys())
    text = f"saved {count(files, 'path')} as checkpoint {checkpoint.op} of {thread!r}"
    output.result(as_json, {"thread": thread, "op": checkpoint.op, "paths": files}, text)


@click.command()
@common.thread_argument
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False))
@common.at_option
@click.option("--force", is_flag=True, help="Replace files that are there already.")
@common.json_option
def extract(thread: str, folder: str, at: str | None, force: bool, as_json: bool) -> None:
    """Write a checkpoint's files into a folder."""
    if not folder:
        raise UsageError("DIR is empty", hint="name a folder, or `.`")
    handle = common.open_store().thread(thread)
    with output.progress("extracting") as advance:
        names = handle.extract(folder, at, overwrite=force, progress=advance)
    data = {"thread": thread, "folder": folder, "paths": len(names)}
    output.result(as_json, data, f"wrote {count(len(names), 'path')} to {folder}")
