"""Steps: calls whose results are recorded, so that a resume does not make them again."""

import functools
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast, overload

from blake3 import blake3

from castore.errors import Unstorable, UsageError
from castore.runs import failures, policy, replay, scopes
from castore.runs.policy import Errors, Retry
from castore.runs.replay import Parked
from castore.runs.scopes import Caught, Scope
from castore.storage import records as r
from castore.storage.packing import Plain
from castore.system import clock
from castore.text import choices_hint, shorten, storable
from castore.threads import decoding, encoding

F = TypeVar("F", bound=Callable[..., Any])

_SHOWN_ARGS_CHARS = 100


class Spec(NamedTuple):
    name: str
    key: str | None = None
    retry: Retry | None = None
    once: bool = False
    raises: tuple[type[Exception], ...] = ()


@overload
def step(function: F, /) -> F: ...
@overload
def step(
    *,
    name: str | None = None,
    key: str | None = None,
    retry: Retry | None = None,
    once: bool = False,
    raises: Errors = (),
) -> Callable[[F], F]: ...
def step(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    key: str | None = None,
    retry: Retry | None = None,
    once: bool = False,
    raises: Errors = (),
) -> Any:
    """Record each call's result in the current run. Works on sync and async functions.

    `name` is what it is recorded as. `key` names the argument that identifies a call, in place of
    its position. `retry` tries it again on the spot. `once` never repeats it, even after a crash
    inside it. `raises` lists errors that are an answer: recorded at once, and never retried.
    """
    policy.check_retry(retry)
    if once and retry:
        raise UsageError("a `once` step can't be retried", hint="drop one of once= and retry=")
    expected = policy.error_classes(raises, "raises")

    def decorate(function: Any) -> Any:
        if not callable(function):
            raise UsageError(f"{function!r:.60} is no function", hint="write @step(name=...)")
        return _wrap(function, Spec(name or name_of(function), key, retry, once, expected))

    return decorate if function is None else decorate(function)


def name_of(function: Any) -> str:
    return storable(getattr(function, "__name__", None) or type(function).__name__)


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or hasattr(function, "_castore_async")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # some built-ins have none
        return inspect.signature(lambda *args, **kwargs: None)


def _wrap(function: Callable[..., Any], spec: Spec) -> Callable[..., Any]:
    signature, execute = signature_of(function), run_async if is_async(function) else run_sync
    if spec.key is not None and spec.key not in signature.parameters:
        raise UsageError(
            f"step {spec.name!r} has no argument {spec.key!r} to use as its key",
            hint=choices_hint(str(spec.key), signature.parameters),
        )
    replay.step_names.add(spec.name)

    # Not `async def`: the slot must be taken at the call, before tasks can overtake each other.
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        scope = scopes.recording_scope(spec.name)
        if scope is None:
            return function(*args, **kwargs)
        arguments = signature.bind(*args, **kwargs).arguments
        key = arguments.get(spec.key, signature.parameters[spec.key].default) if spec.key else None
        return execute(Call(scope, spec, arguments, key), lambda: function(*args, **kwargs))

    if execute is run_async:
        cast(Any, wrapper)._castore_async = True
        getattr(inspect, "markcoroutinefunction", id)(wrapper)
    return wrapper


def fingerprint(scope: Scope, value: object, where: str) -> tuple[str, str]:
    """A value's digest, and its start for people to read."""
    try:
        text = encoding.canonical(value, where)
    except Unstorable as error:
        raise scope.run.doom(error) from None
    shown = text[: 4 * _SHOWN_ARGS_CHARS].decode(errors="ignore")
    return blake3(text).hexdigest(12), shorten(shown, _SHOWN_ARGS_CHARS)


class Call:
    """One call of a step. The sync and async drivers below share all of its logic."""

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
    def announces(self) -> bool:
        """Whether `start` has something to write."""
        return self.spec.once or self.scope.unconfirmed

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

    @contextmanager
    def working(self) -> Iterator[None]:
        self.tries += 1
        started = time.perf_counter()
        try:
            with scopes.at(self.scope, self.slot):
                yield
        finally:
            self.work_s += time.perf_counter() - started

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

    def record(self, plains: dict[str, Plain], started: float, **fields: Any) -> None:
        record = r.Step(
            self.shown, slot=self.slot, name=self.spec.name, digest=self.digest, **fields
        )
        record.work_s, record.tries = round(self.work_s, 6), self.tries
        self.run.commit(record, plains)
        self.run.spent[record.op] = round(time.perf_counter() - started, 6)

    def fail(self, error: Exception) -> float | None:
        """Take note of an error. Returns how long to wait before another try, if there is one."""
        expected = isinstance(error, self.spec.raises)
        if self.spec.retry and not expected and not self.run.fatal:
            rules = policy.resolve(self.spec.retry, self.run.root.config)
            if (delay_s := policy.delay_after(rules, self.tries, error)) is not None:
                return delay_s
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
        return None


def run_sync(call: Call, work: Callable[[], Any]) -> Any:
    if call.recorded:
        return call.replay()
    call.start()
    while True:
        try:
            with call.working():
                result = work()
        except Exception as error:
            if (delay_s := call.fail(error)) is None:
                raise
            clock.sleep(delay_s)
        else:
            return call.succeed(result)


async def run_async(call: Call, work: Callable[[], Any]) -> Any:
    """As `run_sync`, with the disk kept off the event loop."""
    from asyncio import sleep, to_thread

    if call.recorded:
        return await to_thread(call.replay)
    call.run.in_flight += 1
    try:
        await to_thread(call.start) if call.announces else call.start()
        while True:
            try:
                with call.working():
                    result = await work()
            except Exception as error:
                if (delay_s := await to_thread(call.fail, error)) is None:
                    raise
                await sleep(delay_s)
            else:
                return await to_thread(call.succeed, result)
    finally:
        call.run.in_flight -= 1
