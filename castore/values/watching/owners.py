"""What to make of the things that an unregistered object holds and that can't be stored."""

import functools
import os
import re
import sys
import sysconfig
from types import ModuleType, SimpleNamespace
from typing import Any

from castore.values import classes, refusals, structured
from castore.values.equality import is_atom
from castore.values.watching.parts import ABSENT, CanStore

REMEDY = "make it a functools.cached_property, if it is only made on demand"

_SERVICE_NAME = re.compile(r"(client|connection|logger)$", re.I)
_HOLDERS = {"torch.nn.modules.module.Module", "torch.optim.optimizer.Optimizer"}
_SEARCH_DEPTH = 3


def holds_data(value: object, owner: object) -> bool:
    """Whether to look into an unregistered object that an owner holds.

    A library's own objects are left alone: the inside of a client is no state of the run.
    """
    cls = type(value)
    if cls is SimpleNamespace or any(classes.class_name(base) in _HOLDERS for base in cls.__mro__):
        return True
    if refusals.is_handle(cls) or _SERVICE_NAME.search(cls.__name__):
        return False
    own_package = cls.__module__.partition(".")[0] == type(owner).__module__.partition(".")[0]
    return own_package or bool(structured.codec_for(cls)) or not _is_installed(cls.__module__)


@functools.cache
def _is_installed(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None)
    if path is None:
        return module.partition(".")[0] in sys.stdlib_module_names
    standard = path.startswith(sysconfig.get_path("stdlib") + os.sep)
    return standard or "site-packages" in path or "dist-packages" in path


def is_made_on_demand(name: object, old: object, new: object, can_store: CanStore) -> bool:
    """Whether a step has only set up a client, which a new process will set up for itself."""
    if is_atom(new) or not _is_service(name, new):
        return False
    return (old is ABSENT or old is None or _is_service(name, old)) and not can_store(new)


def _is_service(name: object, value: object) -> bool:
    named = isinstance(name, str) and _SERVICE_NAME.search(name) and not is_atom(value)
    return bool(named) or is_service(value)


def is_service(value: Any, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether an object is a live handle, or a thin wrapper around one."""
    if is_atom(value) or isinstance(value, type | ModuleType):
        return False
    if refusals.is_handle(type(value)) or _SERVICE_NAME.search(type(value).__name__):
        return True
    held = classes.attributes(value).values() if depth else ()
    return any(is_service(each, depth - 1) for each in held)
