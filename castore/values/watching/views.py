"""An array that a step made as a view of an argument's memory, which must be a view on replay."""

import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from castore.values import arrays, tensors
from castore.values.refusals import Refused
from castore.values.watching.parts import Mismatch, Part


class View(NamedTuple):
    of: Part
    layout: dict[str, Any]


class Memories:
    """The arrays and tensors among a step's arguments, by the memory that they use."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._parts = parts

    @cached_property
    def _by_memory(self) -> dict[int, list[Part]]:
        found: dict[int, list[Part]] = {}
        for part in self._parts:
            if part.kind.name in ("ndarray", "tensor"):
                found.setdefault(_memory(part.value), []).append(part)
        return found

    def describe(self, value: Any) -> View | None:
        if arrays.is_array(value) and value.size and not value.dtype.hasobject:
            return self._of_array(value)
        if tensors.is_plain(value) and value.numel() and not value.requires_grad:
            return self._of_tensor(value)
        return None

    def _of_array(self, value: Any) -> View | None:
        numpy = sys.modules["numpy"]
        sharing = self._by_memory.get(_memory(value), ())
        overlapping = [part for part in sharing if numpy.may_share_memory(part.value, value)]
        for part in overlapping:
            offset = _address(value) - _address(part.value)
            layout = {"from": part.value.strides, "offset": offset, "dtype": value.dtype}
            layout |= {"shape": value.shape, "strides": value.strides}
            try:
                rebuild(part.value, layout)
            except (Mismatch, ValueError, TypeError):
                continue
            return View(part, layout)
        if overlapping:
            raise Refused("a view of an array that is itself only a view", "keep a `.copy()`")
        return None

    def _of_tensor(self, value: Any) -> View | None:
        for part in self._by_memory.get(_memory(value), ()):
            if part.value.dtype == value.dtype:
                offset = value.storage_offset() - part.value.storage_offset()
                layout = {"from": part.value.stride(), "offset": offset}
                return View(part, layout | {"shape": tuple(value.shape), "strides": value.stride()})
        return None


def _memory(value: Any) -> int:
    if not arrays.is_array(value):
        return int(value.untyped_storage().data_ptr())
    while getattr(value, "base", None) is not None:
        value = value.base
    return id(value)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def rebuild(base: Any, layout: dict[str, Any]) -> Any:
    is_array = arrays.is_array(base)
    if (base.strides if is_array else base.stride()) != layout["from"]:
        raise Mismatch("an array in it is laid out differently")
    shape, strides, offset = layout["shape"], layout["strides"], layout["offset"]
    if not is_array:
        return base.detach().as_strided(shape, strides, base.storage_offset() + offset)
    if layout["dtype"].hasobject or not base.flags.forc:
        raise Mismatch("an array in it has gaps")
    return sys.modules["numpy"].ndarray(shape, layout["dtype"], base, offset, strides)
