"""A checkpoint's conversation, from messages in the shapes that the common libraries use."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from castore.schema import records as r
from castore.storage.content.reading import Reader
from castore.storage.log.manifest import Log
from castore.threads import checkpoints
from castore.views import rendering

_KEYS_MAX = 12
_CHAT_MAX_BYTES = 8 * 2**20
_TYPES = ("human", "ai", "AIMessageChunk", "tool", "system")  # LangChain's names for roles
_ROLES = {
    spelling: role
    for role, spellings in {
        "user": "user human user-prompt",
        "assistant": "assistant ai AIMessageChunk model text thinking tool-call",
        "tool": "tool function tool-return retry-prompt",
        "system": "system developer system-prompt",
    }.items()
    for spelling in spellings.split()
}


@dataclass(frozen=True)
class Message:
    """`calls` has each tool that it calls, with the arguments as an inert view."""

    role: str
    text: str
    name: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)


def chat(log: Log, record: r.Record) -> tuple[str, list[Message]]:
    """The longest conversation among the newest keys of the state, and the key that holds it."""
    known_at, found = log.memo.get(chat, (None, None))
    if known_at != record.at:
        reader, entries = Reader(log), checkpoints.entries(log, record)
        keys = [*list(entries)[-_KEYS_MAX:], *["messages"] * ("messages" in entries)]
        keys = [key for key in dict.fromkeys(keys) if _may_hold_one(reader, *entries[key])]
        keys += record.rebuilt if isinstance(record, r.Node) else []
        chats = ((key, messages(v)) for key, v in checkpoints.view(reader, record, keys).items())
        found = max(chats, key=lambda each: len(each[1]), default=("", []))
        log.memo[chat] = record.at, found
    key, conversation = found
    return key, conversation


def _may_hold_one(reader: Reader, record: r.Record, key: str) -> bool:
    stored = reader.locate(record, key)
    return stored.size <= _CHAT_MAX_BYTES and not stored.is_pieced


def messages(view: Any) -> list[Message]:
    """Empty unless the view is a list of messages. One replaces any earlier one with its id."""
    by_id: dict[str | int, list[Message]] = {}
    for number, item in enumerate(_items(view)):
        fields = _fields(item)
        id = fields["id"] if isinstance(fields.get("id"), str) else number
        if fields.get("type") == "remove":
            by_id = {} if id == "__remove_all__" else {k: v for k, v in by_id.items() if k != id}
        elif found := list(_read(fields)):
            by_id[id] = found
        elif "parts" not in fields:
            return []
    return [message for each in by_id.values() for message in each]


def _items(view: Any) -> list[Any]:
    if isinstance(view, dict) and view.get("$") == "delta":
        return [item for part in view["v"] for item in _items(part) or [part] if item != []]
    if isinstance(view, dict):
        return _items(view.get("v" if "$" in view else "messages"))
    return view if isinstance(view, list) else []


def _fields(item: Any) -> dict[str, Any]:
    match item:
        case {"$": _, "v": inner}:
            return _fields(inner)
        case [str(role), str(content)] if role in _ROLES:
            return {"role": role, "content": content}
    return item if isinstance(item, dict) else {}


def _read(fields: dict[str, Any]) -> Iterator[Message]:
    if isinstance(parts := fields.get("parts"), list):  # Pydantic AI
        yield from (message for part in parts for message in _read(_fields(part)))
        return
    said_by = fields.get("role") or fields.get("part_kind") or fields.get("type")
    is_block = said_by == fields.get("type") and said_by not in _TYPES
    role, content = None if is_block else _ROLES.get(str(said_by)), fields.get("content")
    if said_by == "tool-call":
        yield Message("assistant", "", calls=[_call(fields)])
    elif role and ("content" in fields or "tool_calls" in fields):
        blocks = content if isinstance(content, list) else [content]
        uses = [each for each in blocks if _fields(each).get("type") == "tool_use"]
        calls = list(map(_call, _items(fields.get("tool_calls")) or uses))
        text = "\n\n".join(_text(each) for each in blocks if each is not None and each not in uses)
        yield Message(role, text, str(fields.get("name") or fields.get("tool_name") or ""), calls)


def _call(item: Any) -> tuple[str, Any]:
    fields = _fields(_fields(item).get("function", item))
    arguments = (fields[key] for key in ("args", "arguments", "input") if key in fields)
    return str(fields.get("name") or fields.get("tool_name")), next(arguments, None)


def _text(block: Any) -> str:
    inner = _fields(block).get("text", _fields(block).get("content", block))
    return inner if isinstance(inner, str) else rendering.compact(inner, 2000)
