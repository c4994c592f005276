"""Two instances of one class, or two closures of one factory: one function, but two steps.

Each has a label, a hash of the plain settings that it holds when it is first seen. Settings may
differ between attempts for good reasons, such as a new token. So a record with another label is a
twin's only if that twin is within the calling code's reach.
"""

import enum
import functools
import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from blake3 import blake3

from castore.runs.replay import identities
from castore.values import classes

_SHOWN_CHARS = 200
_REACH_DEPTH = 3
_REACH_MAX = 100_000

steps: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()  # their codes

_labels: dict[int, tuple[weakref.ref[object], str]] = {}


def of_function(function: Any) -> str:
    """What follows its code in a record: `~` and its label, or nothing."""
    while not inspect.ismethod(function) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    if isinstance(function, functools.partial):
        return _label([of_function(function.func), *function.args, *function.keywords.values()])
    if inspect.ismethod(function):
        return of_instance(function.__self__)
    if not inspect.isroutine(function):
        return of_instance(function)
    held = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # it is not filled yet
            held.append(cell.cell_contents)
    return _label(held)


def of_instance(instance: object) -> str:
    if isinstance(instance, type):
        return ""
    identity = id(instance)
    if known := _labels.get(identity):
        return known[1]
    label = _label(classes.attributes(instance).values())
    with suppress(TypeError):  # not everything takes a weak reference
        _labels[identity] = weakref.ref(instance, lambda _: _labels.pop(identity, None)), label
    return label


def _label(values: Iterable[object]) -> str:
    shown = [*map(_shown, values)]
    return "~" + blake3(ascii(shown).encode()).hexdigest(4) if shown else ""


def _shown(value: Any) -> object:
    kind = type(value)
    if kind is str or kind is bytes:
        return value[:_SHOWN_CHARS]
    if kind in (int, bool, float):
        return hash(value) if value == value else None
    if issubclass(kind, enum.Enum):
        return value.name
    return value.__qualname__ if inspect.isfunction(value) else kind.__qualname__


def labels_in_reach(function: str) -> set[str]:
    """Those of the function's instances and closures that the calling code could call."""
    where, found = function.rpartition("#")[0], set()
    for value in _in_reach(sys._getframe()):
        kind = type(value)
        if kind is FunctionType:
            code, label = identities.split(steps.get(value, ""))
            found.add(label if code == function else "")
        elif where.rpartition(".")[0] == identities.place_of(kind):
            found.add(of_instance(value)[1:])
    return found


def _in_reach(frame: FrameType | None) -> Iterator[object]:
    """The variables of the application's frames, and what those hold, to a fixed depth."""
    level: list[object] = []
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith(("castore.", "asyncio.")):
            level += [*frame.f_locals.values(), *frame.f_globals.values()]
        frame = frame.f_back
    seen: dict[int, object] = {}
    for depth in range(_REACH_DEPTH):
        new = {id(each): each for each in level[:_REACH_MAX] if id(each) not in seen}
        seen |= new
        yield from new.values()
        level = [inner for each in new.values() for inner in _held(each, depth)]


def _held(value: Any, depth: int) -> list[object]:
    kind = type(value)
    if kind is dict:
        return list(value.values())[:_REACH_MAX]
    if kind in (list, tuple, set):
        return list(value)[:_REACH_MAX]
    if kind is MethodType:
        return [value.__self__]
    if kind is ModuleType:
        return [] if depth else list(vars(value).values())
    with suppress(Exception):
        return list(classes.attributes(value).values())
    return []
