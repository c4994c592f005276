"""Wall time, for what is stored: deadlines and ages. No ordering depends on it."""

import time


def now() -> float:
    return round(time.time() * 1000) / 1000


def monotonic() -> float:
    """For a wait within this process, which setting the wall clock must not stretch or cut."""
    return time.monotonic()


def sleep(duration_s: float) -> None:
    time.sleep(duration_s)
