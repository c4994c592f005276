"""castore keeps the checkpoints of long-running work in plain files, so that a crash is a pause.

The public API is what this module, `castore.langgraph` and `castore.testing` list in `__all__`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from castore.checkpoint import Checkpoint
    from castore.errors import (
        Busy,
        Cancelled,
        ConfigError,
        Conflict,
        Damaged,
        DiskFull,
        Diverged,
        Error,
        Fatal,
        Held,
        NewerFormat,
        NotAStore,
        NotFound,
        ReadOnly,
        Stale,
        StorageError,
        TimedOut,
        Unregistered,
        Unstorable,
        UsageError,
        Waiting,
    )
    from castore.heartbeat.health import Health
    from castore.heartbeat.ledger import BeatReport
    from castore.runs.batches import Override
    from castore.runs.freshness import Fresh, fresh
    from castore.runs.gates import ask, sleep
    from castore.runs.handlers import Handler, handler
    from castore.runs.parallel import map
    from castore.runs.policy import Retry
    from castore.runs.scopes import RunInfo, current_run, idempotency_key
    from castore.runs.steps import step
    from castore.store import Store
    from castore.thread import Thread
    from castore.threads.importing import ImportReport
    from castore.threads.questions import Question
    from castore.threads.registry import register
    from castore.threads.resources import Resource, factory, resource, secret
    from castore.threads.status import ThreadInfo
    from castore.upkeep.backup import BackupReport
    from castore.upkeep.inspection import Finding
    from castore.upkeep.pruning import Action

__version__ = "1.0.0"

__all__ = [
    "Action",
    "BackupReport",
    "BeatReport",
    "Busy",
    "Cancelled",
    "Checkpoint",
    "ConfigError",
    "Conflict",
    "Damaged",
    "DiskFull",
    "Diverged",
    "Error",
    "Fatal",
    "Finding",
    "Fresh",
    "Handler",
    "Health",
    "Held",
    "ImportReport",
    "NewerFormat",
    "NotAStore",
    "NotFound",
    "Override",
    "Question",
    "ReadOnly",
    "Resource",
    "Retry",
    "RunInfo",
    "Stale",
    "StorageError",
    "Store",
    "Thread",
    "ThreadInfo",
    "TimedOut",
    "Unregistered",
    "Unstorable",
    "UsageError",
    "Waiting",
    "ask",
    "current_run",
    "factory",
    "fresh",
    "handler",
    "idempotency_key",
    "map",
    "register",
    "resource",
    "secret",
    "sleep",
    "step",
]

# Each name is imported on first use, so that a short command loads only the layers it needs.
_HOMES = {
    "Health": "heartbeat.health",
    "BeatReport": "heartbeat.ledger",
    "Override": "runs.batches",
    "ImportReport": "threads.importing",
    "BackupReport": "upkeep.backup",
    "Finding": "upkeep.inspection",
    "Action": "upkeep.pruning",
    "Checkpoint": "checkpoint",
    "Fresh": "runs.freshness",
    "fresh": "runs.freshness",
    "ask": "runs.gates",
    "sleep": "runs.gates",
    "Handler": "runs.handlers",
    "handler": "runs.handlers",
    "map": "runs.parallel",
    "Retry": "runs.policy",
    "RunInfo": "runs.scopes",
    "current_run": "runs.scopes",
    "idempotency_key": "runs.scopes",
    "step": "runs.steps",
    "Store": "store",
    "Thread": "thread",
    "register": "threads.registry",
    "Resource": "threads.resources",
    "factory": "threads.resources",
    "resource": "threads.resources",
    "secret": "threads.resources",
    "Question": "threads.questions",
    "ThreadInfo": "threads.status",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'castore' has no attribute {name!r}")
        home = importlib.import_module(f"castore.{_HOMES.get(name, 'errors')}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return __all__
