"""Wall time, for deadlines and ages. No ordering depends on it."""

import time


def now() -> float:
    return round(time.time() * 1000) / 1000


def sleep(duration_s: float) -> None:
    time.sleep(duration_s)
