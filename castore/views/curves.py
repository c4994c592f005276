"""Each metric of a thread's saves, as points to plot."""

import math
from typing import NamedTuple

from castore.schema import records as r
from castore.storage.log import indexes
from castore.storage.log.manifest import Log
from castore.threads import ranking

_CLOCKS = ("step", "global_step", "epoch")  # metrics that say when, not how well


class Point(NamedTuple):
    x: float
    y: float
    op: int


class Curve(NamedTuple):
    """`against` names the x axis. `lost` counts the values that are not finite."""

    metric: str
    against: str
    points: list[Point]
    lost: int


class _Series(indexes.Index):
    def __init__(self) -> None:
        super().__init__()
        self.by_op: dict[str, dict[int, float]] = {}

    def add(self, record: r.Record) -> None:
        for metric, value in ranking.metrics_of(record).items():
            self.by_op.setdefault(metric, {})[record.op] = value


def has_metrics(log: Log) -> bool:
    return log.state.shape == "plain" and bool(indexes.current(log, _Series).by_op)


def curves(log: Log, most: int) -> list[Curve]:
    """Each has at most about `most` points, among them its lowest, its highest and its last."""
    series = {name: dict(each) for name, each in list(indexes.current(log, _Series).by_op.items())}
    clocks = {name: series[name] for name in _CLOCKS if _counts_up(series.get(name, {}))}
    found = []
    for metric, values in series.items():
        if metric in clocks and len(series) > len(clocks):
            continue
        fitting = (
            n for n, ticks in clocks.items() if n != metric and values.keys() <= ticks.keys()
        )
        against = next(fitting, "checkpoint")
        ticks = clocks.get(against, {})
        points = [Point(ticks.get(op, op), y, op) for op, y in values.items() if math.isfinite(y)]
        found.append(Curve(metric, against, _thinned(points, most), len(values) - len(points)))
    return found


def _counts_up(ticks: dict[int, float]) -> bool:
    values = list(ticks.values())
    return bool(values) and all(map(math.isfinite, values)) and values == sorted(set(values))


def _thinned(points: list[Point], most: int) -> list[Point]:
    if len(points) <= most:
        return points
    size = math.ceil(2 * len(points) / most)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    peaks = {pick(each, key=lambda point: point.y) for each in stretches for pick in (min, max)}
    return sorted(peaks | {points[0], points[-1]})
