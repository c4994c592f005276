"""The daemon: beats on a timer, at due times and when woken, and prunes by the config."""

import logging
import queue
import threading
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from castore.errors import Error
from castore.heartbeat import tickets
from castore.heartbeat.agenda import Entry
from castore.heartbeat.app import App
from castore.heartbeat.beating import Heartbeat
from castore.heartbeat.ledger import describe
from castore.heartbeat.watching import watching
from castore.storage import access
from castore.storage.root import Root
from castore.system import clock
from castore.upkeep import pruning
from castore.views import diagnosis

logger = logging.getLogger("castore.daemon")

_PRUNE_EVERY_BEATS = 360
_GAP_MIN_S = 0.02


class Daemon:
    def __init__(
        self, root: Root, app: App | None, executor: Executor, interval_s: float | None = None
    ) -> None:
        self._root, self._interval_s = root, interval_s
        self._hooks = ThreadPoolExecutor(1, "castore-hook")
        self._heart = Heartbeat(root, app, executor, hooks=self._hooks)
        self._heart.on_done = self._attempt_ended
        self._heart.on_trouble = self._log_trouble
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a signal handler
        self._problems: set[str] = set()
        self._pruner: threading.Thread | None = None
        self._pruned: tuple[float, pruning.Rules] | None = None
        self.stop_requests = 0

    def wake(self) -> None:
        self._wakes.put(None)

    def stop(self) -> None:
        self.stop_requests += 1
        self.wake()

    def _attempt_ended(self, future: Future[str]) -> None:
        if future.cancelled():
            return
        if future.exception():  # not at once, or a worker that can't start would spin
            timer = threading.Timer(1, self.wake)
            timer.daemon = True
            timer.start()
        elif future.result() not in (tickets.BLOCKED, tickets.SKIPPED):
            self.wake()

    def _log_trouble(self, entry: Entry) -> None:
        with suppress(Error):  # the beat reports a thread that can't be read
            about = access.visit(self._root, entry.impulse, partial(diagnosis.info, self._root))
            if about and about.cause:
                logger.warning("thread %r is %s: %s", about.thread, about.status, about.cause)

    def run(self) -> None:
        with watching(self._root, self.wake):
            logger.info("watching %s", self._root.path)
            while not self.stop_requests:
                started = time.monotonic()
                self._turn()
                # Resting as long as the beat took keeps a busy daemon under half a core.
                time.sleep(min(1, max(_GAP_MIN_S, time.monotonic() - started)))
                self._sleep()
        self._hooks.shutdown(wait=False, cancel_futures=True)

    @property
    def _interval(self) -> float:
        return self._interval_s or self._root.config.interval

    def _turn(self) -> None:
        problems = []
        try:
            self._root.reload()
        except Error as error:
            problems.append(f"{error}\nthe last good policies stay in force")
        try:
            report = self._heart.beat(waiting=False)
            problems += report.problems
            if summary := describe(report, quiet=True):
                logger.info("beat %d: %s", report.number, summary)
        except Error as error:
            problems.append(str(error))
        except Exception:
            logger.exception("a beat failed")
        for problem in set(problems) - self._problems:
            logger.error("%s", problem)
        self._problems = set(problems)
        self._prune_if_due()

    def _sleep(self) -> None:
        due = self._heart.next_due()
        timeout_s = self._interval if due is None else min(self._interval, due - clock.now())
        try:
            self._wakes.get(timeout=min(max(0, timeout_s), threading.TIMEOUT_MAX))
            while True:
                self._wakes.get_nowait()
        except queue.Empty:
            pass

    def _prune_if_due(self) -> None:
        """Pruning reads all of history, so it has its own thread and a slower pace."""
        rules = pruning.Rules.of(self._root.config)
        if not rules or (self._pruner and self._pruner.is_alive()):
            return
        ages = [age for age in (rules.expire_after, rules.history_age) if age is not None]
        every_s = max(self._interval, min([self._interval * _PRUNE_EVERY_BEATS, *ages]))
        last = self._pruned
        if last is None or last[1] != rules or time.monotonic() - last[0] >= every_s:
            self._pruned = (time.monotonic(), rules)
            self._pruner = threading.Thread(target=self._prune, args=[rules], daemon=True)
            self._pruner.start()

    def _prune(self, rules: pruning.Rules) -> None:
        try:
            for action in pruning.prune(self._root, rules):
                level = logging.ERROR if action.action == "error" else logging.INFO
                logger.log(level, "prune: thread %r: %s", action.thread, action.detail)
        except Error as error:
            logger.error("%s", error)
