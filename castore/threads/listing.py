"""Choosing threads by status and name."""

from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TypeVar

from castore.errors import Damaged, Error, UsageError
from castore.schema import records as r
from castore.storage import access, layout
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.storage.tree import survey
from castore.system import shelter
from castore.text import choices_hint
from castore.threads import claims

T = TypeVar("T")

_AT_REST = {"open", *r.FINISHED}


def statuses(given: str | Iterable[str] | None) -> set[str]:
    wanted = set(r.STATUSES if given is None else [given] if isinstance(given, str) else given)
    for unknown in wanted - set(r.STATUSES):
        hint = choices_hint(str(unknown), r.STATUSES, f"use one of {', '.join(r.STATUSES)}")
        raise UsageError(f"{unknown!r} is not a status", hint=hint)
    return wanted


def select(
    root: Root,
    given: str | Iterable[str] | None,
    match: str | None,
    describe: Callable[[Log], T],
    on_damage: Callable[[str, Damaged], object] | None = None,
) -> Iterator[T]:
    """Describe each thread that fits. A damaged one is skipped, with a warning by default."""
    wanted = statuses(given)

    def look(log: Log) -> list[T]:
        fits = not layout.is_own(log.name) and (match is None or fnmatchcase(log.name, match))
        return [describe(log)] if fits and claims.status_of(log) in wanted else []

    with root.explained():
        if wanted & _AT_REST:
            impulses = survey.impulses(root)
        else:  # no other status can be in history
            impulses = sorted({place.impulse for place in survey.places(root)})

    def visits() -> Iterator[tuple[str, list[T] | Error]]:
        for impulse in impulses:
            if match is None or "+" in impulse or fnmatchcase(impulse, match):
                try:
                    yield impulse, access.visit(root, impulse, look) or []
                except Error as error:
                    yield impulse, error

    for impulse, found in shelter.in_batches(visits()):
        if isinstance(found, Damaged):
            (on_damage or _warn)(impulse, found)
        elif isinstance(found, Error):
            raise found
        else:
            yield from found


def _warn(impulse: str, error: Damaged) -> None:
    import warnings

    warnings.warn(str(error), RuntimeWarning, stacklevel=4)
