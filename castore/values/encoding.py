"""Python values to bytes: JSON, tags for what JSON lacks, and raw buffers after it."""

import base64
import dataclasses
import enum
import io
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3

from castore.errors import Unstorable
from castore.storage.content.packing import STREAM_MIN_BYTES, Encoded
from castore.text import is_utf8
from castore.values import arrays, registry, scalars
from castore.values.resources import Resource, Secret

DEPTH_MAX = 100
ITEMS_MAX = 200_000_000
DEFAULT_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float, str)}

_BUFFER_MIN_BYTES = 1024
_json = msgspec.json.Encoder()
_sorted_json = msgspec.json.Encoder(order="sorted")


class Foreign(NamedTuple):
    """Bytes from another serializer, stored as they are under its name for their type."""

    type: str
    data: bytes


class _Refused(Exception):
    def __init__(self, what: str, hint: str) -> None:
        self.what, self.hint = what, hint
        self.path: list[str] = []  # filled in from the inside out


def encode(value: object, where: str) -> Encoded:
    """A value's type and bytes. `where` names it in the error if it can't be stored."""
    if type(value) is bytes:
        return Encoded("bytes", value)
    if value is None or (type(value) is str and value.isascii()):
        return Encoded("json", _json.encode(value))
    if type(value) is Foreign:
        return Encoded(f"serde:{value.type}", value.data)
    walker = _Walker(canonical=False)
    text = _json.encode(walker.run(value, where))
    if not walker.buffers:
        return Encoded("json", text)
    segments: list[bytes | memoryview] = [text + b"\n", *walker.buffers]
    if sum(map(len, segments)) < STREAM_MIN_BYTES:
        return Encoded("packed", b"".join(segments))
    return Encoded("packed", lambda: segments)


def canonical(value: object, where: str) -> bytes:
    """JSON that is the same for equal values, whatever the order of their dicts and sets."""
    return _sorted_json.encode(_Walker(canonical=True).run(value, where))


class _Walker:
    def __init__(self, canonical: bool) -> None:
        self.buffers: list[memoryview] = []
        self._canonical = canonical
        self._open: set[int] = set()
        self._items = 0
        self._in_set = 0
        self._large: dict[int, tuple[Any, Any, int]] = {}

    def run(self, value: object, where: str) -> Any:
        try:
            return self.walk(value)
        except _Refused as refused:
            path = "".join(reversed(refused.path))
            path = path if len(path) < 200 else f"{path[:120]}…{path[-60:]}"
            raise Unstorable(
                f"can't store {where}{path}: it is {refused.what}", hint=refused.hint
            ) from None
        except RecursionError:
            raise Unstorable(f"can't store {where}: it is too deep", hint="flatten it") from None

    def walk(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            if value.isascii() or is_utf8(value):
                return value
            return {"$": "str", "v": _base64(value.encode(errors="surrogatepass"))}
        if value is None or kind is bool:
            return value
        if (kind is int and -(2**63) <= value < 2**63) or (kind is float and math.isfinite(value)):
            return value
        identity = id(value)
        if identity in self._open:
            raise _Refused("part of a cycle", "store an id in place of the back reference")
        if len(self._open) >= DEPTH_MAX:
            raise _Refused(f"nested more than {DEPTH_MAX} deep", "flatten it")
        if known := self._large.get(identity):
            self._count(known[2])
            return known[1]
        self._open.add(identity)
        items, buffers = self._items, len(self.buffers)
        if kind is dict:
            form = self._dict(value)
        else:
            form = self._list(value) if kind is list else self._tagged(value, kind)
        self._open.remove(identity)
        if self._items - items > 1000 and buffers == len(self.buffers):
            # Remembered so that a list repeated inside itself, level on level, is refused fast.
            self._large[identity] = (value, form, self._items - items)
        return form

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > ITEMS_MAX:
            raise _Refused(f"over {ITEMS_MAX:,} items", "use an array, or save it as a file")

    def _list(self, items: Iterable[Any]) -> list[Any]:
        form: list[Any] = []
        walk, add = self.walk, form.append
        try:
            for item in items:
                add(walk(item))
        except _Refused as refused:
            refused.path.append(f"[{len(form)}]")
            raise
        self._count(len(form))
        return form

    def _dict(self, mapping: Any) -> Any:
        self._count(len(mapping))
        walk, key = self.walk, None
        try:
            if "$" not in mapping and {*map(type, mapping)} <= {str} and is_utf8("".join(mapping)):
                form = {}
                for key, item in mapping.items():
                    form[key] = walk(item)
                return form
            pairs = []
            for key, item in mapping.items():
                pairs.append([walk(key), walk(item)])
        except _Refused as refused:
            refused.path.append(f"[{key!r:.60}]")
            raise
        if self._canonical:
            pairs.sort(key=_sorted_json.encode)
        return {"$": "dict", "v": pairs}

    def _tagged(self, value: Any, kind: type) -> dict[str, Any]:
        if entry := registry.by_class.get(kind):
            return {"$": "object", "class": entry.name, "v": self.walk(entry.encode(value))}
        if kind is tuple:
            return {"$": "tuple", "v": self._list(value)}
        if kind is set or kind is frozenset:
            self._in_set += 1
            items = sorted(self._list(value), key=_sorted_json.encode)
            self._in_set -= 1
            return {"$": kind.__name__, "v": items}
        if kind is bytes or kind is bytearray:
            return {"$": kind.__name__, **self._bytes(memoryview(value), _BUFFER_MIN_BYTES)}
        if form := self._collection(value, kind):
            return form
        try:
            if scalar := scalars.BY_TYPE.get(kind):
                return {"$": scalar.tag, "v": self.walk(scalar.encode(value))}
            if array := arrays.describe(value):
                return {"$": array[0], "layout": self.walk(array[1]), **self._bytes(array[2], 64)}
        except TypeError as error:
            raise _Refused(str(error), "convert it to a plain form first") from None
        raise _refusal(value, kind)

    def _collection(self, value: Any, kind: type) -> dict[str, Any] | None:
        if kind is OrderedDict:  # a PyTorch state_dict carries its module versions as an attribute
            form = {"$": "ordereddict", "v": self._dict(value)}
            return form | {"attrs": self._dict(vars(value))} if vars(value) else form
        if kind is Counter:
            return {"$": "counter", "v": self._dict(value)}
        if kind is deque:
            return {"$": "deque", "maxlen": value.maxlen, "v": self._list(value)}
        if kind is defaultdict:
            if value.default_factory not in DEFAULT_FACTORIES.values():
                raise _Refused("a defaultdict with a custom factory", "pass dict(it) instead")
            name = value.default_factory.__name__
            return {"$": "defaultdict", "factory": name, "v": self._dict(value)}
        if kind is Resource:
            return {"$": "resource", "kind": self.walk(value.kind), "v": self._dict(value.params)}
        if kind is Secret:
            return {"$": "secret", "v": self.walk(value.variable)}
        return None

    def _bytes(self, data: memoryview, buffer_min_bytes: int) -> dict[str, Any]:
        if len(data) < buffer_min_bytes or self._in_set:  # sorting a set would reorder buffers
            return {"v": _base64(data)}
        if self._canonical:
            return {"blake3": blake3(data).hexdigest()}
        self.buffers.append(data)
        return {"size": len(data)}


def _base64(data: bytes | memoryview) -> str:
    return base64.b64encode(data).decode()


def _refusal(value: Any, kind: type) -> _Refused:
    what = f"a {registry.class_name(kind)}"
    structured = dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)
    if structured or registry.is_model(kind) or hasattr(kind, "_fields"):
        return _Refused(f"{what}, which is not registered", f"castore.register({kind.__name__})")
    live = ("close", "acquire", "fileno", "__enter__", "__aenter__")
    if isinstance(value, io.IOBase) or any(hasattr(kind, method) for method in live):
        return _Refused(
            f"{what}, a live handle that a new process would not have",
            "store how to get it again, with castore.resource(kind, ...)",
        )
    if hasattr(kind, "bit_generator") or hasattr(kind, "getstate"):
        return _Refused(what, "store its state: `rng.bit_generator.state`, or `rng.getstate()`")
    if callable(value):
        return _Refused(f"{what}, and code is not stored", "store its name or its result instead")
    return _Refused(
        what,
        "convert it to plain data, or use castore.register(cls, encode=, decode=); "
        "for a client or a connection, use castore.resource",
    )
