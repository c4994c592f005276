"""Gates: places where a run parks, holding no process, until an answer or a time comes."""

from typing import Any

from castore import units
from castore.errors import TimedOut, UsageError
from castore.runs.replay import calls, scopes
from castore.runs.replay.run import Parked, Run
from castore.schema import records as r
from castore.storage.content.packing import Encoded
from castore.system import clock
from castore.text import is_utf8
from castore.values import encoding

UNSET: Any = type("Unset", (), {"__repr__": lambda _: "UNSET"})()


def ask(
    name: str, payload: Any = None, *, timeout: units.Duration | None = None, default: Any = UNSET
) -> Any:
    """Park until someone answers, and return the answer. Not awaited, even in an async handler.

    `payload` is shown with the question. After `timeout` the answer is `default`; with no
    default, TimedOut is raised.
    """
    if not isinstance(name, str) or not name or not is_utf8(name):
        raise UsageError(f"a gate's name is text, not {name!r:.60}", hint='ask("approve", ...)')
    scope = scopes.handler_scope("ask()")
    timeout_s = None if timeout is None else units.seconds(timeout, "timeout")
    digest, shown = calls.fingerprint(scope, payload, f"the payload of {name!r}")
    fallback = {} if default is UNSET else {"result": encoding.encode(default, "the default")}
    question = {"question": encoding.encode(payload, "the payload")}
    slot = _pass(
        scope, r.Ask(slot="", name=name, digest=digest), shown, timeout_s, question, fallback
    )
    if "result" not in scope.run.answers[slot].values:
        error = TimedOut(
            f"nobody answered {slot!r} in time", hint="catch TimedOut, or give ask() a default"
        )
        scope.run.blame[id(error)] = (error, slot, True)
        raise error
    return scope.run.load(lambda: scope.run.answers[slot], "result")


def sleep(duration: units.Duration) -> None:
    """Park until that much time has passed since the run first got here. Not awaited."""
    record = r.Ask(sleep=True, slot="", name="sleep")
    _pass(scopes.handler_scope("sleep()"), record, "", units.seconds(duration), {}, {})


def _pass(
    scope: scopes.Scope,
    record: r.Ask,
    shown: str,
    timeout_s: float | None,
    question: dict[str, Encoded],
    fallback: dict[str, Encoded],
) -> str:
    """Return the gate's slot once it has an answer, and park until then."""
    record.slot, moment = scope.enter(record.name, lambda: record.digest)
    record.deadline = None if timeout_s is None else clock.now() + timeout_s
    scope.match(record.slot, r.Ask, record.digest, shown)
    try:
        if settled(scope.run, record, question, fallback):
            return record.slot
    except Parked:
        pass
    raise scope.park(moment.caller)


def settled(
    run: Run, record: r.Ask, question: dict[str, Encoded], fallback: dict[str, Encoded]
) -> bool:
    """Put a question unless it has been put, and tell whether it has its answer."""
    slot = record.slot
    if slot in run.answers:
        return True
    asked = run.recorded.get(slot)
    if not isinstance(asked, r.Ask):
        run.go_live()
        run.commit(asked := record, question)
    if asked.deadline is not None and clock.now() >= asked.deadline:
        run.go_live()
        timeout = r.Answer(timed_out=True, slot=slot, name=asked.name)
        if run.commit(timeout, fallback, lambda record, now: record if slot in now.asked else None):
            return True
    run.waiting.append(asked)
    return False
