"""One process of a drill. It drives the work to its end, or dies at a chosen boundary."""

import os
import pickle
import signal
import sys
import traceback
from itertools import count
from typing import Any, NamedTuple, NoReturn

from castore.errors import Error, Held, UsageError, Waiting
from castore.heartbeat.app import load_handler
from castore.runs.lifecycle import running
from castore.runs.lifecycle.staging import Request
from castore.schema import records as r
from castore.storage import access
from castore.store import Store
from castore.system import clock
from castore.text import printable

THREAD = "drill"
FINISHED, FAILED, REFUSED, HELD = 0, 11, 12, 13


class Script(NamedTuple):
    target: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    answers: dict[str, list[Any]]
    allow_effects: bool


def is_boundary(record: r.Record) -> bool:
    """An intent is none: a kill there holds the run by design."""
    return isinstance(record, r.Step | r.Ask | r.Answer | r.Node | r.Writes)


class _Child:
    def __init__(self, folder: str, script: Script, kill_at: int) -> None:
        self._store, self._script, self._kill_at = Store(folder), script, kill_at
        self._boundaries = count(1)
        self._store._root.on_commit = self._committed
        self._thread = self._store.thread(THREAD)

    def _committed(self, record: r.Record) -> None:
        if isinstance(record, r.Intent) and record.once and not self._script.allow_effects:
            self.leave(
                REFUSED,
                f"step {record.name!r} is marked `once`, and a drill would run it many times\n"
                "hint: point it at a sandbox, then pass --allow-effects or allow_effects=True",
            )
        if is_boundary(record) and next(self._boundaries) == self._kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def leave(self, code: int, message: str) -> NoReturn:
        with open(
            os.path.join(self._store.root, "message"), "w", errors="backslashreplace"
        ) as file:
            file.write(message)
        os._exit(code)

    def drive(self) -> None:
        handler = load_handler(self._script.target)
        if self._thread.exists:
            _skip_to(self._thread.info().updated.timestamp())
        while True:
            try:
                script, root = self._script, self._store._root
                running.run_now(Request.of(root, handler, script.args, script.kwargs, THREAD))
                return
            except Waiting:
                self._unpark()
            except Held as error:
                self.leave(HELD, error.message)
            except Exception:
                if not self._thread.exists or self._thread.status != "failed":
                    raise

    def _unpark(self) -> None:
        """Give scripted answers; with none to give, jump to the time that the run waits for."""
        questions = self._thread.questions
        scripted = [
            q for q in questions if q.id in self._script.answers or q.name in self._script.answers
        ]
        for question in scripted:
            answers = self._script.answers.get(question.id) or self._script.answers[question.name]
            self._thread.answer(
                question.id, answers[min(self._answered(question.name), len(answers) - 1)]
            )
        due = self._thread.info().next_try
        if not scripted and due is None:
            name = questions[0].name if questions else ""
            what = f"asks {name!r}, and no answer is scripted" if questions else "is not ready"
            self.leave(REFUSED, f"the work {what}\nhint: pass --answer GATE=VALUE or answers=")
        if not scripted and due:
            _skip_to(due.timestamp())

    def _answered(self, name: str) -> int:
        return access.existing(
            self._store._root,
            THREAD,
            lambda log: sum(
                isinstance(each, r.Answer) and each.name == name for each in log.records()
            ),
        )


def _skip_to(time_s: float) -> None:
    """Move this process's castore clock on, so that a drill does not sit through a sleep."""
    now, ahead_s = clock.now, time_s + 0.002 - clock.now()
    if ahead_s > 0:
        clock.now = lambda: now() + ahead_s


def main() -> None:
    # The script comes on a pipe from the drill's own process, not from a store.
    sys.path[:] = pickle.load(sys.stdin.buffer)
    folder, kill_at, target = pickle.load(sys.stdin.buffer)
    child = None
    try:
        load_handler(target)  # first, since the arguments may be of its classes
        child = _Child(folder, Script(*pickle.load(sys.stdin.buffer)), kill_at)
        child.drive()
    except Exception as error:
        message = str(error) if isinstance(error, Error) else traceback.format_exc()
        child = child or _Child(folder, Script(target, (), {}, {}, False), 0)
        child.leave(
            REFUSED if isinstance(error, UsageError) else FAILED, printable(message, keep="\n")
        )
