"""`export`."""

from typing import Any

import click

from castore.checkpoint import load_state
from castore.cli import common, output
from castore.errors import NotFound
from castore.storage.log.manifest import Log
from castore.text import count
from castore.threads import checkpoints
from castore.training import exporting
from castore.values.outline import Path


@click.command()
@common.thread_argument
@common.at_option
@click.option(
    "--key", "keys", multiple=True, help="Only what is under this key; repeat to go deeper."
)
@click.option(
    "--output",
    "-o",
    "file",
    metavar="FILE",
    required=True,
    type=click.Path(dir_okay=False),
    help="The safetensors file to write.",
)
@click.option("--force", is_flag=True, help="Replace the file if it is there already.")
@common.json_option
def export(
    thread: str, at: str | None, keys: tuple[str, ...], file: str, force: bool, as_json: bool
) -> None:
    """Write a checkpoint's tensors to a safetensors file."""
    root = common.open_root()
    exporting.require_ready(file, force)

    def read(log: Log) -> tuple[int, Any]:
        record = checkpoints.find(log, at)

        def under(path: Path) -> Any:
            value: Any = load_state(root, log, record, [path] if path else None, {})
            for step in path:
                value = value[step]
            return value

        try:
            return record.op, under(keys)
        except NotFound:  # a list's items and an optimizer's parameters go by number
            numbered = (*keys[:1], *(int(k) if checkpoints.is_number(k) else k for k in keys[1:]))
            return record.op, under(numbered)

    op, value = common.with_thread(root, thread, read)
    done = exporting.export(value, keys, file)
    data = {"thread": thread, "op": op, "file": file, **done._asdict()}
    text = f"wrote {count(done.tensors, 'tensor')} of checkpoint {op} to {file}"
    if done.left_out:
        shown = ", ".join(done.left_out[:3]) + (", ..." if done.left_out[3:] else "")
        text += f"; left out {count(len(done.left_out), 'other value')} ({shown})"
    output.result(as_json, data, text)
