"""Worker processes, one attempt each at a time, so that a job that kills one harms no other."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, TypeVar

from castore.runs.replay.run import pausing

T = TypeVar("T")


class Workers(Executor):
    """A pool of one process for each worker: a shared pool would fail every task at one death."""

    def __init__(self, count: int) -> None:
        self._queue = ThreadPoolExecutor(count, "castore-worker")
        self._pools: dict[int, tuple[ProcessPoolExecutor, int]] = {}
        self._futures: set[Future[Any]] = set()
        self._stopping = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        future = self._queue.submit(self._run, fn, *args, **kwargs)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

    def _run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        slot = threading.get_ident()
        try:
            if slot not in self._pools:
                pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)
                self._pools[slot] = (pool, pool.submit(os.getpid).result())
                if self._stopping:
                    self._signal(signal.SIGTERM)
            pool = self._pools[slot][0]
            if not self._stopping and pool.submit(_was_signalled).result():
                self._pools.pop(slot)[0].shutdown()  # it was told to stop, and the daemon was not
                return self._run(fn, *args, **kwargs)
            return pool.submit(fn, *args, **kwargs).result()
        except BrokenProcessPool:
            self._pools.pop(slot, None)
            raise

    def _signal(self, number: int) -> None:
        alive = {child.pid for child in multiprocessing.active_children()}
        for _, pid in list(self._pools.values()):
            if pid in alive:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def stop(self, grace_s: float, hurry: Callable[[], bool] = bool) -> None:
        """Ask runs to pause at their next step; kill those that have not after `grace_s`."""
        self._stopping = True
        self._queue.shutdown(wait=False, cancel_futures=True)
        self._signal(signal.SIGTERM)
        while self._futures and grace_s > 0 and not hurry():
            wait(list(self._futures), timeout=0.1)
            grace_s -= 0.1
        if self._futures:
            self._signal(signal.SIGKILL)
        self.shutdown()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._queue.shutdown(wait, cancel_futures=cancel_futures)
        for pool, _ in self._pools.values():
            pool.shutdown(wait)


def _was_signalled() -> bool:
    return pausing.is_set()


def _prepare() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: pausing.set())
    # A process that a step forks must still end when it is told to.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    """So that the claims of a killed daemon's workers are freed for another daemon."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
