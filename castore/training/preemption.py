"""A scheduler's warning, as a flag that a loop reads when its state is consistent."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

from castore.errors import UsageError


class Preemption:
    """True once one of its signals has come. `signal` says which."""

    def __init__(self, signals: tuple[int, ...]) -> None:
        self.signal: int | None = None
        self._pid = os.getpid()
        self._before: dict[int, Any] = {}
        for number in dict.fromkeys(signals):
            try:
                self._before[number] = signal.signal(number, self._note)
            except (OSError, ValueError, TypeError):
                self.close()
                raise UsageError(
                    f"{number!r:.60} is no signal that a process can catch",
                    hint="pass signals such as signal.SIGTERM, each on its own",
                ) from None

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.signal = number
        before = self._before.get(number)
        if number == signal.SIGTERM and os.getpid() != self._pid:
            self.close()  # a forked worker has no loop to read this, and `terminate` must work
            signal.raise_signal(number)
        elif isinstance(getattr(before, "__self__", None), Preemption) and callable(before):
            before(number, frame)

    def __bool__(self) -> bool:
        return self.signal is not None

    def __repr__(self) -> str:
        return f"<preemption: {signal.strsignal(self.signal) if self.signal else 'no signal yet'}>"

    def is_set(self) -> bool:
        return bool(self)

    def close(self) -> None:
        """Give the signals back to the handlers that had them."""
        while self._before:
            number, handler = self._before.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def preemption(*signals: int) -> Preemption:
    """From now on SIGTERM and SIGUSR1, or the signals given, only set the flag that is returned.

    As a `with` block, it gives the signals back at the end.
    """
    if threading.current_thread() is not threading.main_thread():
        raise UsageError(
            "only the main thread can catch signals",
            hint="call castore.preemption() there, and pass the flag to this thread",
        )
    return Preemption(signals or (signal.SIGTERM, signal.SIGUSR1))
