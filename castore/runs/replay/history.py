"""What a run's manifest says of its calls, indexed for a replay."""

from bisect import bisect
from collections import Counter

from castore.runs.replay import drift, position
from castore.runs.replay.slots import scope_of
from castore.schema import records as r
from castore.storage.log.manifest import Log


class Emitted:
    """What earlier attempts have emitted."""

    def __init__(self) -> None:
        self.tries: dict[str, int] = {}  # by step: the `attempt` of its latest chunks
        self.counts: Counter[str] = Counter()  # between steps, by the call that they came after

    def note(self, record: r.Chunks) -> None:
        if record.step is None:
            self.counts[record.after] += len(record.values)
        else:
            self.tries[record.step] = record.attempt


class History:
    """`_load` fills it, and does so again if retention moves the records."""

    def _load(self, log: Log) -> None:
        self.recorded: dict[str, r.Step | r.Ask] = {}
        self.answers: dict[str, r.Answer] = {}
        self.patches: dict[str, r.Patch] = {}
        self.last_in_scope: dict[str, int] = {}
        self._latest: dict[str | None, r.Step] = {}  # by name
        self.discarded: set[str] = set()
        self.emitted = Emitted()
        self.once: set[str] = set()  # the slots of steps that must not repeat
        self.began_at: list[int] = []  # the offset of each attempt
        self.ended_by: dict[str, int] = {}  # failures that ended one, and where
        state = log.state
        for record in log.records(state.job if state.shape == "graph" or state.first_job else 0):
            if isinstance(record, r.Call):
                self._note(record)
            elif isinstance(record, r.Chunks):
                self.emitted.note(record)
            elif isinstance(record, r.Attempt):
                self.began_at.append(record.at)
            elif isinstance(record, r.Retried | r.Fail):
                if isinstance(record, r.Fail) and record.recorded:
                    self.ended_by[record.step] = record.at
                self.discarded.update(record.forget)
                for slot in record.forget:
                    self.recorded.pop(slot, None)
                    self.answers.pop(slot, None)
        self.landmarks = drift.Landmarks(self.recorded)
        self._first_ops: dict[str, int] = {}  # of the calls and maps that tasks made
        for slot, each in self.recorded.items():
            parts = slot.split("/") if "@" in slot else []
            for length in range(1, len(parts) + 1, 2):
                self._first_ops.setdefault("/".join(parts[:length]), each.op)
        self.stems = {
            (scope_of(slot), each.name, digest): slot.rpartition("/")[2].partition("#")[0]
            for slot, each in self.recorded.items()
            if "@" in slot.rpartition("/")[2]
            for digest in filter(None, (each.digest, each.alike))
        }

    def _note(self, record: r.Call) -> None:
        if isinstance(record, r.Step):
            self.recorded[record.slot] = record
            if not record.error:
                self._latest[record.name] = record
        elif isinstance(record, r.Ask):
            self.recorded[record.slot] = record
        elif isinstance(record, r.Answer):
            self.answers[record.slot] = record
            return
        elif isinstance(record, r.Patch):
            self.patches[record.slot] = record
            return
        elif isinstance(record, r.Intent) and record.once:
            self.once.add(record.slot)
        self.last_in_scope[scope_of(record.slot)] = record.at

    def pass_gate(self, slot: str) -> None:
        if slot not in self.discarded:
            answer = self.answers[slot]
            position.last_answer.set(max(position.last_answer.get(), answer.op))
            # An answer from outside is seen by the next attempt.
            later = self.began_at[bisect(self.began_at, answer.at) :][:1] if answer.by else []
            position.parked_until.set(max(position.parked_until.get(), answer.at, *later))

    def was_before_gate(self, slot: str) -> bool:
        """Whether it was recorded while the calling task was parked, and so is another task's."""
        return 0 < self._first_ops.get(slot, 0) < position.last_answer.get()
