"""Two folders for one thread, as a copy made without deleting leaves them."""

from contextlib import suppress

from castore.storage import layout, lines
from castore.storage.layout import Place
from castore.storage.records import Header
from castore.storage.root import Root


def rank(root: Root, place: Place) -> tuple[int, int, int] | None:
    """Staging number, generation, length: the highest is the thread. None for no manifest."""
    if not root.dir.is_dir(place.path):
        return None
    for generation in layout.generations(root.dir.names(place.path))[-1:]:
        path = f"{place.path}/{layout.manifest(generation)}"
        with suppress(FileNotFoundError), root.dir.open(path) as file:
            size = file.stat().st_size
            first = next(lines.scan(file.read, 0, size), None)
            known = first.record if first else None
            return known.seq if isinstance(known, Header) else -1, generation, size
    return None


def outranked(root: Root, place: Place, others: list[Place]) -> bool:
    """Whether one of the other places holds a later state of the thread than `place` does."""
    ranks = [found for other in others if other != place and (found := rank(root, other))]
    ours = rank(root, place) if ranks else None
    return ours is not None and max(ranks) > ours
