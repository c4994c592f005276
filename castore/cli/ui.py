"""`ui`."""

import sys

import click

from castore.cli import common, output
from castore.errors import UsageError


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="0 takes any free one. Default: 7411 if that is free.",
)
@click.option("--read-only", is_flag=True, help="Show everything, and change nothing.")
@common.json_option
def ui(port: int | None, read_only: bool, as_json: bool) -> None:
    """Serve a live web console on this machine.

    Its first line of output is the address to open, with a token that lets you in.
    """
    root = common.open_root()
    try:
        from castore.ui.serving import Server
    except ModuleNotFoundError as error:
        hint = "install castore with [ui]"
        raise UsageError(f"the console needs {error.name}", hint=hint) from None
    server = Server(root, port, read_only=read_only)
    output.result(as_json, {"url": server.url, "read_only": read_only}, server.url)
    sys.stdout.flush()
    server.run()
