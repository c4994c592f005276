"""The kinds of object whose changes `mutation` can put back, and which kind an object is."""

from collections import deque
from types import FunctionType, MethodType, ModuleType
from typing import Any

from castore.values import arrays, classes, registry, tables, tensors
from castore.values.resources import Resource, Secret
from castore.values.watching import buffers, containers, objects, owners
from castore.values.watching.parts import Kind, Part

_OPAQUE, _TUPLE, _LIST = Kind(), containers.Tuple(), containers.Sequence()
_DICT, _SET, _BYTES = containers.Mapping(), containers.Set(), buffers.Bytes()
_ARRAY, _TENSOR = buffers.Array(), buffers.Tensor()
_OBJECTS, _TABLE = containers.ObjectArray(), objects.Table()
_OBJECT, _ENCODED, _RANDOM = objects.Attributes(), objects.Encodable(), objects.Generator()
_UNREGISTERED = objects.Attributes()

_KINDS = (_TUPLE, _LIST, _DICT, _SET, _BYTES, _ARRAY, _OBJECTS, _TENSOR, _TABLE)
KINDS = {kind.name: kind for kind in (*_KINDS, _OBJECT, _ENCODED, _RANDOM)}

_CONTAINERS: dict[type, Kind] = {
    list: _LIST,
    dict: _DICT,
    tuple: _TUPLE,
    set: _SET,
    frozenset: _SET,
    deque: _LIST,
    bytearray: _BYTES,
}
_NO_STATE = (type, FunctionType, MethodType, ModuleType, Resource, Secret)


def _kind_of(value: Any) -> Kind:
    cls = type(value)
    if kind := _CONTAINERS.get(cls):
        return kind
    if arrays.holds_objects(value):
        return _OBJECTS
    if arrays.is_array(value):
        return _OPAQUE if value.dtype.hasobject else _ARRAY
    if tensors.is_plain(value):
        return _TENSOR
    if classes.class_name(cls) in objects.GENERATORS:
        return _RANDOM
    if cls not in registry.by_class and (table := tables.identify(value)):
        return _TABLE if table[1] in table[0].MUTABLE else _OPAQUE
    entry = objects.entry_of(value)
    if entry and not entry.codec:
        return _ENCODED
    for base, kind in _CONTAINERS.items():
        if issubclass(cls, base):
            return kind
    if entry:
        return _OBJECT
    return _OPAQUE if issubclass(cls, _NO_STATE) else _UNREGISTERED


def is_owner(value: object) -> bool:
    return _kind_of(value) is _UNREGISTERED


def part_of(value: Any, parent: Part | None, step: Any) -> Part:
    kind = _kind_of(value)
    if kind is _UNREGISTERED and parent and not owners.holds_data(value, parent.root.value):
        kind = _OPAQUE
    try:
        part = Part(value, kind, parent, step)
    except Exception:  # its `encode` fails, so it is one more thing that can't be stored
        part = Part(value, _OPAQUE, parent, step)
    part.owner |= kind is _UNREGISTERED
    return part


def may_be_absent(part: Part) -> bool:
    """Whether an earlier step may have made it on demand, so that a replay does not have it."""
    assert part.parent
    holder = part.parent
    cached = holder.kind.name == _OBJECT.name and classes.is_cached(type(holder.value), part.step)
    return cached or (part.kind is _UNREGISTERED and owners.is_service(part.value))
