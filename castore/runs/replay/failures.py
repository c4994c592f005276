"""Exceptions as records, and back again for a replay."""

import contextlib
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from castore import errors
from castore.errors import Diverged, Unstorable
from castore.schema.records import Failure
from castore.storage.content.packing import Encoded
from castore.text import storable
from castore.values import encoding
from castore.values.registry import class_name

_TRACEBACK_CHARS = 8000
_OS_FIELDS = ("errno", "strerror", "filename", "filename2")


def users_traceback(error: BaseException) -> str:
    """A traceback without castore's own frames."""
    report = traceback.TracebackException.from_exception(error)
    ours = (os.path.dirname(errors.__file__) + os.sep, contextlib.__file__, "<frozen")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format())


def describe(error: BaseException) -> Failure:
    trace = users_traceback(error)
    message = "(its message could not be read)"
    with suppress(Exception):
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
    name = class_name(type(error)).replace("castore.errors.", "castore.")
    return Failure(name, storable(message), storable(trace[-_TRACEBACK_CHARS:], _TRACEBACK_CHARS))


def capture(error: BaseException) -> Encoded:
    """An exception's arguments and attributes, as far as they can be stored."""
    return encoding.encode(_state(error), "the error")


def _state(error: BaseException) -> dict[str, Any]:
    fields = {name: getattr(error, name) for name in _OS_FIELDS if isinstance(error, OSError)}
    attrs = {name: value for name, value in fields.items() if value is not None} | vars(error)
    state = {
        "class": class_name(type(error)),
        "args": list(error.args) if _can_store(error.args) else [describe(error).message],
        "attrs": {name: value for name, value in attrs.items() if _can_store(value)},
    }
    if isinstance(error, BaseExceptionGroup):
        state |= {"args": [error.message], "group": [_state(each) for each in error.exceptions]}
    return state


def _can_store(value: object) -> bool:
    try:
        encoding.encode(value, "")
    except Unstorable:
        return False
    return True


def rebuild(state: dict[str, Any], expected: Sequence[type[Exception]], slot: str) -> Exception:
    """Make the exception again from a class that is loaded already; nothing is imported."""
    known = (
        cls for cls in (*expected, *_subclasses(Exception)) if class_name(cls) == state["class"]
    )
    cls: Any = next(known, None)
    if cls is None:
        raise Diverged(
            f"step {slot!r} failed with {state['class']}, a class that this process does not have",
            hint="import that class before the step is called, or list it in step(raises=...)",
        )
    args = state["args"]
    if "group" in state:
        args = [*args, [rebuild(each, expected, slot) for each in state["group"]]]
    # Constructors often take other arguments than they pass on, so only a built-in one is run.
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: Exception = builtin.__new__(cls, *args)
    error.args = tuple(args)
    with suppress(TypeError):
        builtin.__init__(error, *args)
    for name, value in state["attrs"].items():
        with suppress(AttributeError):
            setattr(error, name, value)
    return error


def _subclasses(cls: type[Exception]) -> Iterator[type[Exception]]:
    """Newest first, so that a class defined twice is found in its latest form."""
    yield cls
    for subclass in reversed(cls.__subclasses__()):
        yield from _subclasses(subclass)
