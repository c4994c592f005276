"""The application's classes that may be stored. Nothing is ever imported by a stored name."""

import dataclasses
import enum
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from castore.errors import Unregistered, UsageError

C = TypeVar("C", bound=type)


class Entry(NamedTuple):
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


by_class: dict[type, Entry] = {}
_by_name: dict[str, Entry] = {}


@overload
def register(
    cls: C,
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
) -> C: ...
@overload
def register(*, name: str) -> Callable[[C], C]: ...
def register(
    cls: Any = None,
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
) -> Any:
    """Let instances of a class be stored; also a decorator.

    Dataclasses, enums, named tuples and Pydantic models need nothing more. Any other class needs
    `encode`, which returns something storable, and `decode`, which takes that back. Instances are
    stored under `name`, by default `module.Class`: pass the old one after moving a class.
    """
    if cls is None:
        return lambda cls: register(cls, name=name, encode=encode, decode=decode)
    if not isinstance(cls, type) or (encode is None) != (decode is None):
        raise UsageError(
            f"can't register {cls!r:.100}",
            hint="pass a class, with both `encode` and `decode` or neither",
        )
    if encode is None or decode is None:
        encode, decode = _default_codec(cls)
    entry = Entry(name or class_name(cls), encode, decode)
    by_class[cls] = _by_name[entry.name] = entry
    return cls


def module_name(module: str) -> str:
    """A script's name as a module, so that running it and importing it agree."""
    if module not in ("__main__", "__mp_main__"):
        return module
    main = sys.modules.get(module)
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    return os.path.splitext(os.path.basename(getattr(main, "__file__", None) or "__main__"))[0]


def class_name(cls: type) -> str:
    return f"{module_name(cls.__module__)}.{cls.__qualname__}".removeprefix("builtins.")


def rebuild(name: str, state: Any) -> Any:
    if name not in _by_name:
        raise Unregistered(
            f"the stored value holds a {name!r}, which is not registered in this process",
            hint=f"import the class and call castore.register(cls, name={name!r})",
        )
    try:
        return _by_name[name].decode(state)
    except Exception as error:
        raise Unregistered(
            f"the stored {name!r} no longer fits the class of that name: {error!r}",
            hint="register the class with a `decode` that takes the stored form",
        ) from error


def is_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_fields__") and hasattr(cls, "model_construct")


def _default_codec(cls: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    if issubclass(cls, enum.Enum):
        return lambda member: member.value, cls
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return lambda row: row._asdict(), lambda state: cls(**state)
    if is_model(cls):
        return _model_state, lambda state: _model(cls, state)
    if dataclasses.is_dataclass(cls):
        return _dataclass_state, lambda state: _dataclass(cls, state)
    raise UsageError(
        f"castore does not know how to take a {class_name(cls)} apart",
        hint="pass `encode` and `decode` to castore.register",
    )


def _dataclass_state(instance: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(instance)]
    state = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    extra = {k: v for k, v in getattr(instance, "__dict__", {}).items() if k not in state}
    extra.pop("__orig_class__", None)
    return {**state, "__dict__": extra} if extra else state


def _dataclass(cls: Any, state: dict[str, Any]) -> Any:
    """`__init__` is not run again: `__post_init__` has had its effect on the stored fields."""
    instance, extra = object.__new__(cls), state.pop("__dict__", {})
    fields = {field.name: field for field in dataclasses.fields(cls)}
    _require_known(state, fields)
    for name, field in fields.items():
        if name in state:
            continue
        if field.default is not dataclasses.MISSING:
            state[name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            state[name] = field.default_factory()
        elif field.init:
            raise ValueError(f"the new field {name!r} has no default")
    for name, value in {**state, **extra}.items():
        object.__setattr__(instance, name, value)
    return instance


def _model_state(model: Any) -> dict[str, Any]:
    state = {name: v for name, v in model.__dict__.items() if name in type(model).model_fields}
    hidden = {
        "__unset__": sorted(state.keys() - model.model_fields_set),
        "__extra__": getattr(model, "__pydantic_extra__", None),
        "__private__": getattr(model, "__pydantic_private__", None),
    }
    return state | {name: value for name, value in hidden.items() if value}


def _model(cls: Any, state: dict[str, Any]) -> Any:
    unset, extra = state.pop("__unset__", []), state.pop("__extra__", {})
    private = state.pop("__private__", {})
    _require_known(state, cls.model_fields)
    for name, field in cls.model_fields.items():
        if name not in state and field.is_required():
            raise ValueError(f"the new field {name!r} has no default")
    model = cls.model_construct({*state, *extra} - {*unset}, **state, **extra)
    model.__dict__.update(state)
    if private:
        object.__setattr__(model, "__pydantic_private__", private)
    return model


def _require_known(state: dict[str, Any], fields: dict[str, Any]) -> None:
    if gone := state.keys() - fields.keys():
        raise ValueError(f"it has no field {min(gone)!r}")
