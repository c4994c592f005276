"""Classes that say what their fields are: enums, named tuples, dataclasses and Pydantic models.

An instance is made again without its constructor, whose effect is already in the stored fields.
"""

import copy
import dataclasses
import enum
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from castore.values import classes

State = dict[str, Any]


class Default(NamedTuple):
    value: Any = None
    factory: Callable[..., Any] | None = None


class Codec(NamedTuple):
    """`fields` is what digests are made of, so it must stay as the first release had it.

    `state` adds whatever else the instance holds, under `__dict__`, and `build` takes either.
    """

    fields: Callable[[Any], Any]
    state: Callable[[Any], Any]
    build: Callable[[Any, Any], Any]
    defaults: Callable[[Any], dict[str, Default]]


def is_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_validator__") and hasattr(cls, "model_construct")


def codec_for(cls: type) -> Codec | None:
    if issubclass(cls, enum.Enum):
        return ENUM
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return NAMED_TUPLE
    if is_model(cls):
        return MODEL
    return DATACLASS if dataclasses.is_dataclass(cls) else None


def without_caches(cls: type, state: State) -> State:
    """A state less the values that `cached_property` has filled in."""
    if "__dict__" not in state:
        return state
    others = {k: v for k, v in state["__dict__"].items() if not classes.is_cached(cls, k)}
    return _with_others({k: v for k, v in state.items() if k != "__dict__"}, others)


def _with_others(fields: State, others: State) -> State:
    return fields | {"__dict__": others} if others else fields


def _completed(state: State, names: Collection[str], defaults: dict[str, Default]) -> State:
    """Stored fields in the class's order, with defaults for those that it has gained since."""
    if gone := state.keys() - names:
        raise ValueError(f"it has no field {min(gone)!r}")
    fields = {}
    for name in names:
        if name in state:
            fields[name] = state[name]
        elif name in defaults:
            value, factory = defaults[name]
            fields[name] = factory() if factory else value
        else:
            raise ValueError(f"the new field {name!r} has no default")
    return fields


def _row_fields(row: Any) -> State:
    return dict(row._asdict())


def _row_state(row: Any) -> State:
    return _with_others(_row_fields(row), getattr(row, "__dict__", {}))


def _row_defaults(cls: Any) -> dict[str, Default]:
    return {name: Default(value) for name, value in getattr(cls, "_field_defaults", {}).items()}


def _row(cls: Any, state: State) -> Any:
    others = state.pop("__dict__", {})
    if state.keys() != set(cls._fields):  # its constructor knows the defaults of new fields
        state = _row_fields(cls(**state)) | state
    row = tuple.__new__(cls, [state[name] for name in cls._fields])
    for name, value in others.items():
        classes.set_attribute(row, name, value)
    return row


def _dataclass_fields(instance: Any) -> State:
    names = [field.name for field in dataclasses.fields(instance)]
    state = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    others = {k: v for k, v in getattr(instance, "__dict__", {}).items() if k not in state}
    others.pop("__orig_class__", None)
    return _with_others(state, others)


def _dataclass_state(instance: Any) -> State:
    cls, state = type(instance), _dataclass_fields(instance)
    if (base := classes.native_base(cls)) is not object:
        raise TypeError(
            f"its fields leave out the contents of its base, {classes.class_name(base)}"
        )
    if slots := classes.slots_of(cls).keys() - state.keys():
        held = {k: v for k, v in classes.attributes(instance).items() if k in slots}
        return _with_others(state, state.get("__dict__", {}) | held)
    return state


def _dataclass_defaults(cls: Any) -> dict[str, Default]:
    defaults: dict[str, Default] = {}
    for field in dataclasses.fields(cls):
        if hasattr(field.default, "is_required"):  # `pydantic.Field(...)` in a Pydantic dataclass
            defaults |= _declared_defaults({field.name: field.default})
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = Default(field.default)
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = Default(factory=field.default_factory)
    return defaults


def _dataclass(cls: Any, state: State) -> Any:
    instance, others = object.__new__(cls), state.pop("__dict__", {})
    fields = dataclasses.fields(cls)
    if state.keys() != {field.name for field in fields}:
        defaults = _dataclass_defaults(cls)
        names = [f.name for f in fields if f.init or f.name in state or f.name in defaults]
        state = _completed(state, names, defaults)
    for name, value in (state | others).items():
        object.__setattr__(instance, name, value)
    return instance


def _model_fields(model: Any) -> State:
    declared = type(model).model_fields
    state = {name: value for name, value in model.__dict__.items() if name in declared}
    hidden = {
        "__unset__": sorted(state.keys() - model.model_fields_set),
        "__extra__": getattr(model, "__pydantic_extra__", None),
        "__private__": getattr(model, "__pydantic_private__", None),
    }
    return state | {name: value for name, value in hidden.items() if value}


def _model_state(model: Any) -> State:
    cls, state = type(model), _model_fields(model)
    if missing := cls.model_fields.keys() - state.keys():
        raise TypeError(f"its field {min(missing)!r} has no value")
    others = {
        name: value
        for name, value in model.__dict__.items()
        if name not in state and name != "__orig_class__" and not classes.is_cached(cls, name)
    }
    # Even an empty `__dict__` tells `_model` that nothing is left for `model_post_init` to do.
    return state | {"__dict__": others} if others or cls.__pydantic_post_init__ else state


def _declared_defaults(declared: dict[str, Any]) -> dict[str, Default]:
    return {
        name: Default(field.default, field.default_factory)
        for name, field in declared.items()
        if field.default_factory or type(field.default).__name__ != "PydanticUndefinedType"
    }


def private_defaults(cls: Any) -> dict[str, Default]:
    return _declared_defaults(cls.__private_attributes__)


def _model_default(field: Any, known: State) -> Any:
    if getattr(field, "default_factory_takes_validated_data", False):
        return field.default_factory(known)
    return field.default_factory() if field.default_factory else copy.deepcopy(field.default)


def _model(cls: Any, state: State) -> Any:
    unset, extra = state.pop("__unset__", []), dict(state.pop("__extra__", {}))
    private, others = dict(state.pop("__private__", {})), state.pop("__dict__", None)
    declared, given = cls.model_fields, {*state, *extra} - {*unset}
    allows_extra = cls.model_config.get("extra") == "allow"
    for name, field in declared.items():
        if name in extra:
            state[name] = extra.pop(name)
        elif name not in state and not field.is_required():
            state[name] = _model_default(field, state)
    fields = _completed(state, declared, {})

    def assemble(fields: State, extra: State, private: State | None) -> Any:
        model = object.__new__(cls)
        object.__setattr__(model, "__dict__", fields)
        object.__setattr__(model, "__pydantic_fields_set__", set(given))
        if not cls.__pydantic_root_model__:
            object.__setattr__(model, "__pydantic_extra__", extra if allows_extra else None)
        if private is not None or not cls.__pydantic_root_model__:
            object.__setattr__(model, "__pydantic_private__", private)
        return model

    if others is None and cls.__pydantic_post_init__:
        # Stored before the class had this hook, or by the first release, which relied on it for
        # all but the fields. It runs on a copy, since it may change the fields again.
        trial = assemble(copy.deepcopy(fields), copy.deepcopy(extra), None)
        trial.model_post_init(None)
        others = {name: value for name, value in vars(trial).items() if name not in fields}
        private = (trial.__pydantic_private__ or {}) | private
    for name in private_defaults(cls).keys() - private.keys():
        private[name] = _model_default(cls.__private_attributes__[name], fields)
    has_private = private or cls.__private_attributes__
    return assemble(fields | (others or {}), extra, private if has_private else None)


def _member_value(member: enum.Enum) -> Any:
    return member.value


ENUM = Codec(_member_value, _member_value, lambda cls, value: cls(value), lambda cls: {})
NAMED_TUPLE = Codec(_row_fields, _row_state, _row, _row_defaults)
DATACLASS = Codec(_dataclass_fields, _dataclass_state, _dataclass, _dataclass_defaults)
MODEL = Codec(_model_fields, _model_state, _model, lambda cls: _declared_defaults(cls.model_fields))
