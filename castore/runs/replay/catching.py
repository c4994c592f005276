"""Which of the steps' failures the handler has caught.

A failure is recorded as soon as anyone makes another call, since that call may depend on it. It is
*caught* once a call is made while the error is no longer on its way out of the handler. If the
attempt fails, the failures that were not caught are discarded, and those steps run again.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from castore.runs.replay import failures, interruptions, position
from castore.runs.replay.run import Run


class Failed:
    """One call's failure, raised in `caller`. `record` is None if it is on disk."""

    def __init__(self, slot: str, error: BaseException, record: Callable[[], None] | None) -> None:
        self.slot, self.record = slot, record
        self.error: BaseException | None = error  # until it is caught
        self.caller: position.Caller | None = position.caller()


class Failures:
    """Those of one scope that are not yet both caught and recorded."""

    def __init__(self, run: Run) -> None:
        self.open: list[Failed] = []
        self._run = run
        self._tasks: weakref.WeakSet[Any] | None = None  # that an error may travel through
        self._recording: Any = None

    def add(self, failed: Failed) -> None:
        with self._run.mutex:
            self._recording = self._recording or threading.RLock()
            if position.running_loop() and failed.caller not in (self._tasks or ()):
                self._tasks = self._tasks or weakref.WeakSet()
                self._tasks.update(sys.modules["asyncio"].all_tasks())
            self.open.append(failed)

    def judge(self, caller: "position.Caller", is_settled: bool) -> None:
        """Someone goes on. `is_settled` says that no error is between one task and the next."""
        held: set[int] | None = None
        handled = {id(error) for error in self._run.handling()}
        for failed in list(self.open):
            if failed.error is None:
                continue
            if caller is not failed.caller and id(failed.error) not in handled:
                goes_on = not getattr(failed.caller, "done", lambda: True)()
                if _unseen(failed.caller) or not (is_settled or goes_on):
                    continue
                held = self._held() if held is None else held
                if id(failed.error) in held:
                    continue
            failed.error = failed.caller = None
        self._drop_finished()

    def _held(self) -> set[int]:
        ended = filter(None, map(_unseen, list(self._tasks or ())))
        return {id(each) for error in ended for each in interruptions.related(error)}

    @property
    def has_unrecorded(self) -> bool:
        return any(failed.record for failed in self.open)

    def record(self) -> None:
        """Whoever calls this may rely on them being durable, even if another is writing them."""
        if self.open:
            with self._recording:
                for failed in list(self.open):
                    if failed.record:
                        failed.record()
                        failed.record = None
            self._drop_finished()

    def _drop_finished(self) -> None:
        with self._run.mutex:
            self.open = [each for each in self.open if each.record or each.error is not None]

    def uncaught(self) -> list[str]:
        """The slots to discard if the attempt fails now."""
        return [each.slot for each in self.open if each.error is not None and not each.record]


def _unseen(task: Any) -> BaseException | None:
    """The error that a task ended with, if nobody has asked for it. Asking would change that."""
    error: BaseException | None = (
        task._exception if getattr(task, "_log_traceback", False) else None
    )
    return error


def raise_from(run_id: str, slot: str, error: BaseException) -> NoReturn:
    """Raise a call's error. This frame stays in its traceback, where `source_of` finds it."""
    try:
        failures.raise_again(error)
    finally:
        del error


def source_of(run: Run, error: BaseException) -> tuple[str, bool]:
    """The slot that an error came from, and whether it is that very call's error."""
    if run.fatal is error and run.fatal_slot:
        return run.fatal_slot, False
    own = {id(each) for each in interruptions.leaves(error)}
    for each in interruptions.related(error):
        entry = each.__traceback__
        while entry:
            frame, entry = entry.tb_frame, entry.tb_next
            if frame.f_code is raise_from.__code__ and frame.f_locals["run_id"] == run.id:
                return frame.f_locals["slot"], id(each) in own
    return "", False
