"""Classes made for a replay, where an error's own class is not loaded or would not do."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from castore.values import classes
from castore.values.exceptions import lost

_CONSTANT_CHARS_MAX = 200
_LINEAGE, _REPLAY = "_castore_lineage", "_castore_replay"

Lineage = list[dict[str, Any]]


class Replay(NamedTuple):
    """What an instance of a stand-in answers with, in place of its class's code."""

    text: str | None
    shown: str | None
    deferred: dict[str, Callable[[], Any]]  # attributes that are made, or found lost, when read


def lineage_of(cls: type) -> Lineage:
    """A class and its bases, with enough of each to make a stand-in that fails loudly."""
    if _LINEAGE in vars(cls):
        return msgspec.json.decode(vars(cls)[_LINEAGE], type=Lineage)
    return [_describe(base) for base in cls.__mro__[:-1]]


def _describe(cls: type) -> dict[str, Any]:
    form: dict[str, Any] = {"class": classes.class_name(cls)}
    if cls.__module__ == "builtins":
        return form
    public = {
        name: member
        for name, member in vars(cls).items()
        if not name.startswith("_") and type(member) is not types.MemberDescriptorType
    }
    constants = {name: value for name, value in public.items() if _is_constant(value)}
    more = {"constants": constants, "members": sorted(public.keys() - constants.keys())}
    return (
        form
        | {"module": classes.module_name(cls.__module__)}
        | {k: v for k, v in more.items() if v}
    )


def _is_constant(value: object) -> bool:
    if type(value) is str:
        return value.isprintable() and len(value) <= _CONSTANT_CHARS_MAX
    if type(value) is int or type(value) is float:
        return abs(value) < 2**63
    return value is None or type(value) is bool


def real_class(name: str, base: type = BaseException) -> Any:
    return next((cls for cls in classes.loaded(name, base) if _LINEAGE not in vars(cls)), None)


def replay_of(error: BaseException) -> Replay | None:
    return getattr(error, _REPLAY, None) if _LINEAGE in vars(type(error)) else None


def attach(error: BaseException, replay: Replay) -> None:
    classes.set_attribute(error, _REPLAY, replay)


def for_lineage(lineage: Lineage, own: type | None) -> Any:
    """A class of the same name, on `own` or else on the nearest bases that are loaded."""
    found = (
        [own, *(real_class(base["class"], object) for base in lineage[1:])] if not own else [own]
    )
    bases: list[type] = []
    for cls in filter(None, found):
        # A base that is no exception is a mixin. One with a finalizer would act on stored data.
        harmless = issubclass(cls, BaseException) or not hasattr(cls, "__del__")
        if harmless and not any(cls in base.__mro__ for base in bases):
            bases.append(cls)
    return _make(msgspec.json.encode(lineage), tuple(bases))


@functools.lru_cache(maxsize=512)  # so that two errors of one class have one stand-in
def _make(lineage_json: bytes, bases: tuple[type, ...]) -> type:
    lineage = msgspec.json.decode(lineage_json)
    name, module = lineage[0]["class"], lineage[0].get("module", "builtins")
    qualname = name.removeprefix(f"{module}.")
    present = {classes.class_name(cls) for base in bases for cls in base.__mro__}
    members: dict[str, Any] = {}
    for base in reversed(lineage):
        own = {member: _Absent(member, name) for member in base.get("members", ())}
        for member, value in (own | base.get("constants", {})).items():
            if base["class"] in present or member.startswith("_"):
                members.pop(member, None)
            else:
                members[member] = value
    members |= {
        "__module__": module,
        "__qualname__": qualname,
        "__slots__": (_REPLAY,),
        "__str__": _text,
        "__repr__": _shown,
        "__getattr__": _read,
        # `isinstance` asks this too, so it holds once the handler has imported the class.
        "__class__": property(lambda error: real_class(name) or type(error)),
        _LINEAGE: lineage_json,
    }
    short = qualname.rpartition(".")[2]
    try:
        return types.new_class(short, bases, exec_body=lambda body: body.update(members))
    except TypeError:  # such as for a plain `Generic` among the bases
        errors = tuple(base for base in bases if issubclass(base, BaseException))
        return types.new_class(short, errors, exec_body=lambda body: body.update(members))


def _text(error: BaseException) -> str:
    replay = replay_of(error)
    return replay.text if replay and replay.text is not None else BaseException.__str__(error)


def _shown(error: BaseException) -> str:
    replay = replay_of(error)
    return replay.shown if replay and replay.shown is not None else BaseException.__repr__(error)


def _read(error: BaseException, name: str) -> Any:
    replay = None if name == _REPLAY else replay_of(error)
    if replay and name in replay.deferred:
        if isinstance(value := replay.deferred[name](), lost.Lost):
            raise lost.refusal(f"the attribute {name!r}", value._castore_lost[0])
        vars(error)[name] = value
        del replay.deferred[name]
        return value
    if name != _REPLAY and (inherited := getattr(super(type(error), error), "__getattr__", None)):
        return inherited(name)
    raise AttributeError(f"{type(error).__name__!r} object has no attribute {name!r}")


class _Absent(NamedTuple):
    """A method or a property of a class that is not loaded."""

    name: str
    class_name: str

    def __get__(self, error: BaseException | None, _: type) -> Any:
        if error is None:
            return self
        if (replay := replay_of(error)) and self.name in replay.deferred:
            return _read(error, self.name)
        what = f"part of {self.class_name}, which this process had not imported"
        raise lost.refusal(f"the attribute {self.name!r}", what)
