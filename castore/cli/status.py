"""`status` and `metrics`."""

from collections.abc import Iterator

import click

from castore import units
from castore.cli import common, output
from castore.cli.output import paint
from castore.text import shorten
from castore.views.health import Health


@click.command()
@common.json_option
def status(as_json: bool) -> None:
    """Show the store's health, and how to move each stuck thread on."""
    health = common.open_store().health()
    output.say_json(health) if as_json else output.page(_lines(health))
    if health.damaged:
        raise SystemExit(1)


def _lines(health: Health) -> Iterator[str]:
    counts = [output.status(name, f"{n:,} {name}") for name, n in health.counts.items() if n]
    age_s = health.last_beat_age_s
    never = "never; run `castore beat` or `castore daemon`"
    yield f"store      {paint(health.root)}"
    yield f"in flight  {', '.join(counts) or 'nothing'}"
    yield f"history    {health.archived:,}"
    yield f"last beat  {never if age_s is None else units.show_duration(age_s) + ' ago'}"
    for label, oldest in (("pending", health.oldest_pending), ("running", health.oldest_running)):
        if oldest:
            where = f", in step {oldest.step!r}" * bool(oldest.step)
            where += f", on {oldest.worker}" * bool(oldest.worker)
            age = units.show_duration(oldest.age_s)
            yield paint(f"{label:<11}longest {oldest.thread!r}, for {age}{where}")
    for each in health.stuck:
        yield ""
        cause, *more = (paint(shorten(line, 240)) for line in each.cause.split("\n")[:4])
        yield f"{paint(each.thread, bold=True)}  {output.status(each.status)}  {cause}"
        yield from (f"    {line}" for line in more)
        yield f"    {paint(output.runnable(each.fix), 'cyan')}"


@click.command()
@common.json_option
def metrics(as_json: bool) -> None:
    """Print the store's health for Prometheus."""
    from prometheus_client import generate_latest

    from castore.heartbeat.metrics import registry

    found = registry(common.open_root())
    if not as_json:
        output.say(generate_latest(found).decode().rstrip())
        return
    for sample in (sample for family in found.collect() for sample in family.samples):
        output.say_json({"name": sample.name, "labels": sample.labels, "value": sample.value})
