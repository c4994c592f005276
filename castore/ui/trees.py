"""An inert view as a tree to unfold, of a size that a page can hold."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from castore.text import count, shorten
from castore.views import rendering

_INLINE_CHARS = 80
_TEXT_CHARS = 4000
_CHILDREN_MAX = 100
_DEPTH_MAX = 12


@dataclass
class Node:
    """A leaf's `text` is its value; a branch's says what it holds. `more` counts those left out."""

    label: str
    text: str = ""
    kind: str = "other"
    children: "list[Node]" = field(default_factory=list)
    more: int = 0


def tree(view: Any, budget: int = 300) -> Node:
    """Level by level, so that what is left out is the deepest."""
    top = Node("")
    todo = deque([(top, view, 0)])
    while todo:
        node, view, depth = todo.popleft()
        node.text = rendering.compact(view, _INLINE_CHARS + 1)
        name, parts = _parts(view)
        if isinstance(view, str):
            is_prose = "\n" in view or len(view) > _INLINE_CHARS
            node.kind, node.text = "text", shorten(view, _TEXT_CHARS) if is_prose else node.text
        elif not isinstance(view, list | dict):
            node.kind = "number"
        elif parts and len(node.text) > _INLINE_CHARS and budget > 0 and depth < _DEPTH_MAX:
            shown = parts[: min(budget, _CHILDREN_MAX)]
            budget -= len(shown)
            node.text = f"{name}, {count(len(parts), 'item')}"
            node.children = [Node(shorten(str(label), 200)) for label, _ in shown]
            node.more = len(parts) - len(shown)
            todo += [
                (n, part, depth + 1) for n, (_, part) in zip(node.children, shown, strict=True)
            ]
    return top


def _parts(view: Any) -> tuple[str, list[tuple[object, Any]]]:
    match view:
        case list():
            return "list", list(enumerate(view))
        case {"$": "dict", "v": list(pairs)}:
            return "dict", [(rendering.compact(pair[0], 60), pair[-1]) for pair in pairs]
        case {"$": tag}:
            return str(view.get("class", tag)).rpartition(".")[2], _parts(view.get("v"))[1]
        case dict():
            return "dict", list(view.items())
    return "", []
