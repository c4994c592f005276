"""What is in flight, read from the live tree. History is never looked at."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from castore.errors import Error
from castore.schema import records as r
from castore.storage import access, layout
from castore.storage.layout import Place
from castore.storage.log import lines
from castore.storage.log.manifest import Log, damaged
from castore.storage.root import Root
from castore.storage.tree import duplicates, placement, survey
from castore.system import shelter


@dataclass(slots=True)
class Entry:
    """A thread in flight, as it was when last read."""

    impulse: str
    places: list[Place]
    name: str
    id: str
    state: r.State
    seq: int
    lane: str | None
    after: list[str]
    settled: bool  # whether the tree matches the manifest
    has_resolution: bool
    stamp: tuple[str, int, int]  # the manifest's path, size and time


class Agenda:
    """Keeps what it has read, so that an unchanged thread costs two `stat` calls."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self.entries: dict[str, Entry] = {}
        self.strays: dict[str, list[Place]] = {}  # in the tree, but no thread has that name
        self.problems: dict[str, Error] = {}

    @shelter.sheltered
    def scan(self) -> list[Entry]:
        """Every entry, in staging order."""
        listed: dict[str, list[Place]] = {}
        for place in survey.places(self._root):
            listed.setdefault(place.impulse, []).append(place)
        known, self.entries, self.strays, self.problems = self.entries, {}, {}, {}
        for impulse, places in listed.items():
            entry = known.get(impulse)
            if entry and entry.places == places and self._is_current(entry):
                self.entries[impulse] = entry
            else:
                self.read(impulse, places)
        return sorted(self.entries.values(), key=lambda entry: entry.seq)

    def lanes(self) -> dict[str, deque[str]]:
        """Each lane's unfinished entries in order, with those that can't be read."""
        members = [
            (entry.seq, entry.lane, impulse)
            for impulse, entry in self.entries.items()
            if entry.lane is not None and entry.state.status not in r.FINISHED
        ]
        for impulse in self.problems:
            if (job := _salvage_job(self._root, impulse)) and job.lane is not None:
                members.append((job.seq, job.lane, impulse))
        lanes: dict[str, deque[str]] = {}
        for _, lane, impulse in sorted(members):
            lanes.setdefault(lane, deque()).append(impulse)
        return lanes

    def _is_current(self, entry: Entry) -> bool:
        folder, store = entry.places[0].path, self._root.dir
        try:
            found = store.fresh_stat(entry.stamp[0])
            if not found or (found.st_size, found.st_mtime_ns) != entry.stamp[1:]:
                return False
            if store.network:
                return entry.has_resolution == (layout.RESOLUTION in store.names(folder))
            return entry.has_resolution == bool(store.stat(f"{folder}/{layout.RESOLUTION}"))
        except OSError:
            return False

    def read(self, impulse: str, places: list[Place]) -> Entry | None:
        """Read one thread anew. If that fails it is left out, and noted in `problems`."""
        self.entries.pop(impulse, None)
        try:
            entry = access.visit(self._root, impulse, lambda log: self._entry(log, places))
        except Error as error:
            self.problems[impulse] = error
            return None
        if entry:
            self.entries[impulse] = entry
        else:
            self.strays[impulse] = places
        return entry

    def _entry(self, log: Log, places: list[Place]) -> Entry:
        root, state = self._root, log.state
        job = log.get(state.job, r.Stage) if state.job else None
        target = root.dir.readlink(layout.name_link(log.impulse)) or ""
        folder = layout.place_of(target, log.impulse) or places[0]
        home = Place(layout.HISTORY, log.header.beat, log.impulse)
        if (
            job
            and state.status not in r.FINISHED
            and duplicates.outranked(root, folder, [*places, home])
        ):
            raise damaged(log.name, "a newer copy of its folder is in the store")
        wanted = placement.wanted(folder, state)
        files = log.folder.names()
        in_place = set(places) == {p for p in wanted if p and p.area != layout.HISTORY}
        diagnosed = (layout.DIAGNOSIS in files) == (state.shelf == "stalled")
        manifest = f"{places[0].path}/{layout.manifest(log.generation)}"
        return Entry(
            impulse=log.impulse,
            places=places,
            name=log.name,
            id=log.header.id,
            state=state,
            seq=job.seq if job else log.header.seq,
            lane=job.lane if job else None,
            after=job.after if job else [],
            settled=in_place and diagnosed and wanted[0] == folder,
            has_resolution=layout.RESOLUTION in files,
            stamp=(manifest, log.tip.size, log.file.stat().st_mtime_ns),
        )


def _salvage_job(root: Root, impulse: str) -> r.Stage | None:
    with suppress(OSError):
        folder = root.dir.enter(layout.name_link(impulse))
        with folder.open(layout.manifest(duplicates.current_generation(folder) or 0)) as file:
            records = (line.record for line in lines.scan(file.read, 0, file.stat().st_size))
            return next((record for record in records if isinstance(record, r.Stage)), None)
    return None


def unmet(root: Root, entry: Entry) -> tuple[str, str] | None:
    """The first thread in `after` that is not done or resolved, and what it is instead."""
    for name in entry.after:
        status = access.using(root, name, lambda log: log.state.status if log else "missing")
        if status not in ("done", "resolved"):
            return name, status
    return None
