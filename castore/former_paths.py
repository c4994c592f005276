"""Modules that a release had, and that its pickles of public objects therefore name."""

import importlib
import sys
from types import ModuleType

_MOVED = {
    "heartbeat.health": "views.health",
    "runs.batches": "runs.lifecycle.batches",
    "runs.freshness": "runs.replay.freshness",
    "runs.gates": "runs.replay.gates",
    "runs.parallel": "runs.replay.parallel",
    "runs.scopes": "runs.replay.position",
    "runs.steps": "runs.replay.steps",
    "threads.importing": "graphs.importing",
    "threads.questions": "views.questions",
    "threads.registry": "values.registry",
    "threads.resources": "values.resources",
    "threads.status": "views.diagnosis",
}


class _Forward(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):  # tools that look through sys.modules must not import anything
            raise AttributeError(name)
        home = _MOVED[self.__name__.removeprefix("castore.")]
        return getattr(importlib.import_module(f"castore.{home}"), name)


def install() -> None:
    for old in _MOVED:
        sys.modules[f"castore.{old}"] = _Forward(f"castore.{old}")
