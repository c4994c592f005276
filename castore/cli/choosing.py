"""The options by which `ls`, `rm`, `retry`, `resolve` and `cancel` choose threads."""

from collections.abc import Callable, Mapping
from typing import Any

import click

from castore.cli import common
from castore.errors import UsageError


def _labels(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for each in given:
        key, equals, value = each.partition("=")
        if not equals:
            raise UsageError(f"--label is {each!r:.80}", hint="write --label KEY=VALUE")
        if labels.setdefault(key, value) != value:
            hint = "a thread has one value for each key, so give one"
            raise UsageError(f"--label gives {key!r} two values", hint=hint)
    return labels


def _text(_: click.Context, parameter: click.Parameter, given: str | None) -> str | None:
    """An unset shell variable must not widen the choice."""
    if given == "":
        raise UsageError(f"{parameter.opts[0]} is empty", hint="give some text, or leave it out")
    return given


_OPTIONS = (
    common.status_option,
    common.match_option,
    click.option("--prefix", metavar="TEXT", callback=_text, help="Only names that start so."),
    click.option(
        "--label",
        "labels",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_labels,
        help="Only threads with this label; repeatable.",
    ),
    click.option("--path", metavar="PATTERN", help="Only runs of handlers whose path fits."),
    click.option("--cause", metavar="TEXT", callback=_text, help="Only if its cause holds that."),
)


def options(function: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Take these options out of a command's, as keywords for `Store.threads`."""
    names = ("match", "prefix", "labels", "path", "cause")
    return {"status": values.pop("statuses"), **{name: values.pop(name) for name in names}}


def show_labels(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items())
