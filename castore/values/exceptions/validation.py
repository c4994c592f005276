"""Pydantic's `ValidationError`, whose contents are out of reach of attributes."""

from collections.abc import Callable
from typing import Any

from castore.values import classes

CLASS_NAME = "pydantic_core._pydantic_core.ValidationError"


def is_validation_error(cls: type) -> bool:
    return any(classes.class_name(base) == CLASS_NAME for base in cls.__mro__)


def describe(error: Any, text: str, form_of: Callable[[Any], Any]) -> dict[str, Any]:
    lines = []
    for line in error.errors():
        form = {key: form_of(line[key]) for key in ("type", "loc", "msg", "input")}
        if "ctx" in line:
            form["ctx"] = [[key, form_of(value)] for key, value in line["ctx"].items()]
        lines.append(form | {"custom": "url" not in line})
    return {"title": error.title, "hide_input": "input_type=" not in text, "lines": lines}


def rebuild(cls: Any, form: dict[str, Any], value_of: Callable[[Any], Any]) -> Any:
    lines = []
    for stored in form["lines"]:
        line = {key: value_of(stored[key]) for key in ("type", "loc", "msg", "input", "custom")}
        if "ctx" in stored:
            line["ctx"] = {key: value_of(value) for key, value in stored["ctx"]}
        lines.append(line)
    # Some messages are worded by whether the input was JSON, which the error does not tell.
    fits = {mode: [_fits(cls, line, mode) for line in lines] for mode in ("python", "json")}
    mode = max(fits, key=lambda mode: sum(fits[mode]))
    details = [_detail(line, known) for line, known in zip(lines, fits[mode], strict=True)]
    return cls.from_exception_data(form["title"], details, mode, form["hide_input"])


def _fits(cls: Any, line: dict[str, Any], mode: str) -> bool:
    """Whether Pydantic knows this type of error, and words it as it was worded."""
    try:
        (made,) = cls.from_exception_data("", [_detail(line, known=True)], mode).errors()
    except Exception:
        return False
    return not line["custom"] and bool(made["msg"] == line["msg"])


def _detail(line: dict[str, Any], known: bool) -> dict[str, Any]:
    detail: dict[str, Any] = {
        key: line[key] for key in ("type", "loc", "input", "ctx") if key in line
    }
    if not known:
        core = classes.library("pydantic_core", "a validation error")
        detail["type"] = core.PydanticCustomError(line["type"], line["msg"], line.get("ctx"))
    return detail
