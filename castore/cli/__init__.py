"""The `castore` command."""

from castore.cli.group import cli


def main() -> None:
    cli(prog_name="castore")
