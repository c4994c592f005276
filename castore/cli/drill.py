"""`drill`."""

from dataclasses import asdict
from typing import Any

import click

from castore.cli import calls, common, output, running
from castore.drill.child import Script
from castore.drill.drilling import run_drill


@click.command(context_settings=running.CALL_SETTINGS)
@running.target_argument
@running.args_argument
@click.option(
    "--answer",
    "answers",
    metavar="NAME=VALUE",
    multiple=True,
    help="For a gate or a message. Repeat a name for values in turn.",
)
@click.option("--ignore", metavar="PATTERN", multiple=True, help="A step or path that may differ.")
@click.option(
    "--sample", type=click.IntRange(1), default=20, help="Most kills to make. Default: 20."
)
@click.option("--allow-effects", is_flag=True, help="Run `once` steps, once for each kill.")
@common.json_option
def drill(
    target: str,
    args: tuple[str, ...],
    answers: tuple[str, ...],
    ignore: tuple[str, ...],
    sample: int,
    allow_effects: bool,
    as_json: bool,
) -> None:
    """Kill a handler at each boundary, resume it, and compare.

    It uses scratch stores, but the steps really run, many times. Exits 1 on a divergence.
    """
    _, values, named = calls.load_call(target, args)
    scripted: dict[str, list[Any]] = {}
    for gate, value in common.pairs(answers, "--answer"):
        scripted.setdefault(gate, []).append(value)
    with output.progress("drilling") as advance:
        report = run_drill(
            Script(target, tuple(values), named, scripted, allow_effects), ignore, sample, advance
        )
    if as_json:
        output.say_json(asdict(report) | {"ok": report.ok})
    else:
        output.page(output.block(str(report), ""))
    if not report.ok:
        raise SystemExit(1)
