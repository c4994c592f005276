"""Interleaved rounds, and their table."""

import gc
import os
import shutil
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

from castore.system import fs

TEXT = "".join(dict.fromkeys(topics.values()))
BENCHMARKS = {}


def benchmark(function):
    BENCHMARKS[function.__name__] = function
    return function


def prose(start, size):
    return (TEXT + TEXT)[start % len(TEXT) :][:size]


def timed(work):
    gc.collect()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@contextmanager
def unsynced():
    with (
        mock.patch.object(fs, "SYNCED", fs.UPDATE),
        mock.patch.object(fs.File, "sync", lambda _: None),
    ):
        yield
    os.sync()


def disk_bytes(path):
    """Allocated blocks, with folders, and each hard-linked file once."""
    found = (each.lstat() for each in Path(path).rglob("*"))
    return sum({each.st_ino: each.st_blocks * 512 for each in found}.values())


def show(value, unit):
    if unit == "bytes":
        return f"{value / 2**20:.2f} MiB" if value >= 2**20 else f"{value / 1024:.0f} KiB"
    if unit == "s":
        return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.3g} ms"
    return f"{value:.3g}{unit}"


def show_ratio(ratio):
    return f"1/{1 / ratio:.0f}" if ratio < 0.095 else f"{ratio:.2f}"


class Bench:
    def __init__(self, options):
        self.options = options
        os.makedirs(options.dir, exist_ok=True)

    @contextmanager
    def folder(self):
        path = tempfile.mkdtemp(dir=self.options.dir)
        try:
            yield Path(path).absolute()
        finally:
            shutil.rmtree(path)
            os.sync()

    def race(self, contenders, rounds=None):
        """Collect each one's figures, in a new folder every round, rotating who goes first.

        The folders go at the end, since deleting slows the disk for whoever comes next.
        """
        results, names = {name: [] for name in contenders}, list(contenders)
        with ExitStack() as folders:
            for turn in range(rounds or self.options.rounds):
                for name in names[turn % len(names) :] + names[: turn % len(names)]:
                    results[name].append(contenders[name](folders.enter_context(self.folder())))
                    os.sync()
        return results

    def ratio(self, work, results, peer, figure="s", target=None, ours="castore"):
        if peer not in results:
            return
        unit = "bytes" if figure == "bytes" else "s"
        mine, theirs = ([each[figure] for each in results[name]] for name in (ours, peer))
        ratios = [a / b for a, b in zip(mine, theirs, strict=True)]
        median = statistics.median(ratios)
        spread = f" ({show_ratio(min(ratios))} to {show_ratio(max(ratios))})" if unit == "s" else ""
        goal = target and f"≤ {show_ratio(target)}: {'met' if median <= target else 'MISSED'}"
        against = f"{peer}, {show(statistics.median(theirs), unit)}"
        self.row(
            work, show(statistics.median(mine), unit), against, show_ratio(median) + spread, goal
        )

    def absolute(self, work, value, unit, target=None):
        goal = target and f"≤ {show(target, unit)}: {'met' if value <= target else 'MISSED'}"
        self.row(work, show(value, unit), "", "", goal)

    def row(self, *cells):
        print("| " + " | ".join(cell or "" for cell in cells) + " |", flush=True)
