"""Listings of the tree."""

from collections.abc import Iterator

from castore.errors import Damaged
from castore.storage import layout
from castore.storage.layout import Place
from castore.storage.root import Root


def beats(root: Root, area: str) -> list[int]:
    return sorted(int(name) for name in root.dir.names(area, fresh=True) if layout.is_beat(name))


def places(root: Root, *, history: bool = False) -> Iterator[Place]:
    """Each folder and symlink in flight. Areas come in the order that folders move through."""
    for area in (layout.AGENDA, layout.STALLED, *([layout.HISTORY] if history else [])):
        for beat in [0] if area == layout.STALLED else beats(root, area):
            for entry in root.dir.names(Place(area, beat, "").parent, fresh=True):
                if layout.is_impulse(entry):
                    yield Place(area, beat, entry)


def impulses(root: Root) -> list[str]:
    """Every claimed name."""
    names = sorted(filter(layout.is_impulse, root.dir.names(layout.NAMES, fresh=True)))
    if not names:
        require_names(root)
    return names


def require_names(root: Root) -> None:
    """Without `threads/` every thread would look absent, and its work would start over."""
    if not root.dir.is_dir(layout.NAMES):
        raise Damaged(
            f"the store at {root.path} has lost its {layout.NAMES}/ folder",
            hint="`castore verify --repair` rebuilds it from the manifests",
        )
