"""The end of a run's stream, as passages to read."""

from dataclasses import dataclass, field
from typing import Any

from castore.schema import records as r
from castore.storage.content.reading import Reader
from castore.storage.log.manifest import Log
from castore.views import rendering


@dataclass
class Passage:
    """Chunks in a row from one try of one step. It is `abandoned` if a later try replaced it."""

    step: str | None
    attempt: int
    abandoned: bool
    offset: int = 0  # of its first chunk
    values: list[Any] = field(default_factory=list)


def latest(log: Log, most: int) -> list[Passage]:
    """The last `most` chunks as inert views, oldest first."""
    reader, found, tries = Reader(log), list[Passage](), dict[str | None, int]()
    left = min(most, log.state.chunks)
    records = (each for each in log.backwards() if isinstance(each, r.Chunks))
    while left and (record := next(records, None)):
        step, attempt = record.step, record.attempt
        if not found or (found[-1].step, found[-1].attempt) != (step, attempt):
            replaced = tries.setdefault(step, attempt) > attempt and step is not None
            found.append(Passage(step, attempt, replaced))
        for key in sorted(record.values, key=int, reverse=True)[:left]:
            found[-1].values.append(rendering.glimpse(reader, reader.locate(record, key)))
            found[-1].offset, left = int(key), left - 1
    for passage in found:
        passage.values.reverse()
    return found[::-1]
