"""castore keeps the checkpoints of long-running work in plain files, so that a crash is a pause.

The public API is what this module, `castore.langgraph` and `castore.testing` list in `__all__`.
"""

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
from castore.runs.freshness import Fresh, fresh
from castore.runs.gates import ask, sleep
from castore.runs.handlers import Handler, handler
from castore.runs.parallel import map
from castore.runs.policy import Retry
from castore.runs.scopes import RunInfo, current_run, idempotency_key
from castore.runs.steps import step
from castore.store import Store
from castore.thread import Thread
from castore.threads.registry import register
from castore.threads.resources import Resource, factory, resource, secret
from castore.threads.status import Question, ThreadInfo

__version__ = "1.0.0"

__all__ = [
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
    "Fresh",
    "Handler",
    "Held",
    "NewerFormat",
    "NotAStore",
    "NotFound",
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
