"""Inert views as short text for people."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from castore import units
from castore.storage.content.reading import Reader, Stored
from castore.text import shorten
from castore.values import inert
from castore.views.diffing import Change

_MESSAGES = "langchain_core.messages."
_GLIMPSE_BYTES = 64 * 1024


def compact(view: Any, limit: int = 200) -> str:
    """One line that reads like Python, cut at `limit` characters."""
    text = ""
    for part in _parts(view, limit, 0):
        text += part
        if len(text) > limit:
            break
    return shorten(text, limit)


def glimpse(reader: Reader, stored: Stored, most_bytes: int = _GLIMPSE_BYTES) -> Any:
    """A value's view; or if it is large, one that reads as its size."""
    is_small = stored.size <= most_bytes
    return inert.view(reader, stored) if is_small else {"$": units.show_size(stored.size)}


def lines(view: Any, limit: int, most: int) -> Iterator[str]:
    """A line for each item where one line would not do, and for each message in any case."""
    text = compact(view, limit + 1)
    items = _items(view)
    if not items or (len(text) <= limit and not is_message(items[0][1])):
        yield shorten(text, limit)
        return
    if len(items) > most:
        yield f"… {len(items) - most:,} earlier items"
    for label, item in items[-most:]:
        yield f"{label} {compact(item, limit)}"


def _items(view: Any) -> list[tuple[str, Any]]:
    if isinstance(view, list):
        return [(f"[{index}]", item) for index, item in enumerate(view)]
    if not isinstance(view, dict):
        return []
    if "$" not in view:
        return [(f"{key}:", item) for key, item in view.items()]
    if view["$"] == "delta":
        parts = (part if isinstance(part, list) else [part] for part in view.get("v", ()))
        return [("+", item) for part in parts for item in part]
    return _items(view.get("v")) if view["$"] in ("ordereddict", "tuple", "deque") else []


def is_message(view: Any) -> bool:
    named = isinstance(view, dict) and str(view.get("class", "")).startswith(_MESSAGES)
    return named and "$" in view and isinstance(view.get("v"), dict)


def _parts(view: Any, limit: int, depth: int) -> Iterator[str]:
    if depth > 50:
        yield "…"
    elif isinstance(view, list):
        yield from _joined("[", ([item] for item in view), "]", limit, depth)
    elif not isinstance(view, dict):
        yield json.dumps(view[: limit + 1] if isinstance(view, str) else view, ensure_ascii=False)
    elif "$" not in view:
        yield from _joined("{", map(list, view.items()), "}", limit, depth)
    elif is_message(view):
        message = view["v"]
        yield f"{message.get('type', 'message')}: "
        yield from _parts(message.get("content"), limit, depth + 1)
        for call in message.get("tool_calls") or ():
            if isinstance(call, dict):
                yield f" calls {call.get('name')}({compact(call.get('args'), limit)})"
    elif text := _leaf(view):
        yield text
    elif view["$"] == "dict" and isinstance(view.get("v"), list):
        yield from _joined("{", view["v"], "}", limit, depth)
    else:
        name = view.get("class") or view.get("kind") or view["$"]
        yield f"{str(name).rpartition('.')[2]}("
        yield from _parts(view.get("v"), limit, depth + 1)
        yield ")"


def _joined(start: str, rows: Any, end: str, limit: int, depth: int) -> Iterator[str]:
    yield start
    for index, row in enumerate(rows):
        for column, item in enumerate(row if isinstance(row, list) else [row]):
            yield ": " if column else ", " if index else ""
            yield from _parts(item, limit, depth + 1)
    yield end


def _leaf(view: dict[str, Any]) -> str:
    tag = view["$"]
    with suppress(KeyError, TypeError, ValueError):
        size = f"{units.show_size(view['size'])}, {view['blake3'][:12]}" if "size" in view else ""
        if "layout" in view:
            items = inert.array_items(view)
            shape = f"{view['layout']['dtype']}{view['layout']['shape']}"
            return f"{tag}({shape}, {size or items or '…'})"
        if size:
            return f"{str(tag).removeprefix('serde:')}({size})"
        if tag in ("bytes", "bytearray"):
            return repr(base64.b64decode(view["v"]))
        if tag == "int":
            return str(int(view["v"], 16))
    return "" if "v" in view else str(tag)


def change_line(change: Change, limit: int) -> str:
    if change.change != "changed":
        sign, view = ("+", change.new) if change.change == "added" else ("-", change.old)
        return f"{sign} {change.path}: {compact(view, limit)}"
    path, _, old, new = from_difference(change)
    return f"~ {path}: {compact(old, limit)} → {compact(new, limit)}"


def from_difference(change: Change) -> Change:
    """Two long texts from just before where they first differ."""
    old, new = change.old, change.new
    if isinstance(old, str) and isinstance(new, str):
        skip = len(commonprefix([old, new])) - 20  # noqa: RUF071 - texts, not paths
        if skip > 20:
            return change._replace(old=f"…{old[skip:]}", new=f"…{new[skip:]}")
    return change
