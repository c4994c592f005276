"""One call of a step: its slot, its record and its failures. `execution` drives it."""

import time
from typing import Any, NamedTuple

from blake3 import blake3

from castore.errors import Unstorable
from castore.runs import policy
from castore.runs.policy import Retry
from castore.runs.replay import failures, scopes
from castore.runs.replay.run import Parked
from castore.runs.replay.scopes import Caught, Scope
from castore.schema import records as r
from castore.storage.content.packing import Encoded
from castore.text import shorten
from castore.values import decoding, encoding

_SHOWN_ARGS_CHARS = 100


class Spec(NamedTuple):
    name: str
    key: str | None = None
    retry: Retry | None = None
    once: bool = False
    raises: tuple[type[Exception], ...] = ()


def fingerprint(scope: Scope, value: object, where: str) -> tuple[str, str]:
    """A value's digest, and its start for people to read."""
    try:
        text = encoding.canonical(value, where)
    except Unstorable as error:
        raise scope.run.doom(error) from None
    shown = text[: 4 * _SHOWN_ARGS_CHARS].decode(errors="ignore")
    return blake3(text).hexdigest(12), shorten(shown, _SHOWN_ARGS_CHARS)


class Call:
    """One call of a step. The sync and async drivers share all of this logic."""

    def __init__(self, scope: Scope, spec: Spec, arguments: object, key: object = None) -> None:
        self.scope, self.run, self.spec = scope, scope.run, spec
        self.digest, self.shown = fingerprint(scope, arguments, f"{spec.name}'s arguments")
        label = None
        if spec.key is not None:
            label = key if type(key) is str else encoding.canonical(key, "the key").decode()
        self.slot, self.moment = scope.enter(spec.name, lambda: self.digest, label)
        self.recorded: r.Step | None = scope.match(self.slot, r.Step, self.digest, self.shown)
        self.tries = 0
        self.work_s = 0.0

    def replay(self) -> Any:
        assert self.recorded is not None
        key = "error" if self.recorded.error else "result"
        value = self.run.load(lambda: self.run.recorded[self.slot], key)
        if not self.recorded.error:
            return value
        try:
            error = failures.rebuild(value, self.spec.raises, self.slot)
        except Exception as problem:
            raise self.run.doom(problem) from None
        self.run.blame[id(error)] = (error, self.slot, True)
        raise error

    @property
    def start_waits(self) -> bool:
        """Whether `start` may have to wait for the disk or the network."""
        return self.spec.once or self.scope.unconfirmed or self.run.root.dir.network

    def start(self) -> None:
        if self.run.fatal:
            raise self.run.fatal
        self.run.check_not_moved(self.spec.name, self.digest, self.slot)
        try:
            self.run.go_live()
        except Parked:
            raise self.scope.park(self.moment.caller) from None
        if self.spec.once:
            intent = r.Intent(True, slot=self.slot, name=self.spec.name, digest=self.digest)
            self.run.commit(intent)
            self.scope.unconfirmed = False
        self.scope.confirm(self.slot, self.spec.name)

    def __enter__(self) -> None:
        """One try at the work."""
        self.tries += 1
        self._token = scopes.position.set(scopes.Position(self.scope, self.slot))
        self.work_s -= time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.work_s += time.perf_counter()
        scopes.position.reset(self._token)

    def succeed(self, result: object) -> Any:
        """Record the result, and return it as a replay would."""
        started = time.perf_counter()
        try:
            plain = encoding.encode(result, f"{self.spec.name}'s result")
            decoded = decoding.decode(plain)
        except Exception as error:
            self.run.blame[id(error)] = (error, self.slot, False)
            raise self.run.doom(error) from None
        self.record({"result": plain}, started)
        return decoded

    def record(self, encoded: dict[str, Encoded], started: float, **fields: Any) -> None:
        record = r.Step(
            self.shown, slot=self.slot, name=self.spec.name, digest=self.digest, **fields
        )
        record.work_s, record.tries = round(self.work_s, 6), self.tries
        if written := self.run.commit(record, encoded):
            self.run.spent[written.op] = round(time.perf_counter() - started, 6)

    def fail(self, error: Exception) -> float | None:
        """Take note of an error. Returns how long to wait before another try, if there is one."""
        expected = isinstance(error, self.spec.raises)
        if self.spec.retry and not expected and not self.run.fatal:
            rules = policy.resolve(self.spec.retry, self.run.root.config)
            if (delay_s := policy.delay_after(rules, self.tries, error)) is not None:
                return delay_s
        self.note_failure(error, expected)
        return None

    def note_failure(self, error: BaseException, expected: bool = False) -> None:
        self.run.blame[id(error)] = (error, self.slot, False)
        described, captured = failures.describe(error), failures.capture(error)

        def record() -> None:
            self.record({"error": captured}, time.perf_counter(), error=described)
            self.run.blame[id(error)] = (error, self.slot, True)

        if expected:
            record()
        else:
            with self.run.mutex:
                self.scope.caught.append(Caught(self.moment, record))
