"""Gates: places where a run parks, holding no process, until an answer or a time comes."""

from collections.abc import Callable
from typing import Any

from castore import units
from castore.errors import TimedOut, UsageError
from castore.runs.replay import calls, catching, position, scopes
from castore.runs.replay.arguments import Digests
from castore.runs.replay.run import Parked, Run
from castore.schema import records as r
from castore.storage.content.packing import Encoded
from castore.system import clock
from castore.text import is_utf8
from castore.threads import family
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
    scope = position.handler_scope("ask()")
    timeout_s = None if timeout is None else units.seconds(timeout, "timeout")
    digests = calls.digests_of(scope.run, payload, f"the payload of {name!r}")
    fallback = {} if default is UNSET else {"result": encoding.encode(default, "the default")}
    question = {"question": encoding.encode(payload, "the payload")}
    slot = pass_gate(scope, r.Ask(slot="", name=name), digests, timeout_s, question, fallback)
    if "result" not in scope.run.answers[slot].values:
        hint = "catch TimedOut, or give ask() a default"
        catching.raise_from(
            scope.run.id, slot, TimedOut(f"nobody answered {slot!r} in time", hint=hint)
        )
    return scope.run.load(lambda: scope.run.answers[slot], "result")


def sleep(duration: units.Duration) -> None:
    """Park until that much time has passed since the run first got here. Not awaited."""
    scope, record = position.handler_scope("sleep()"), r.Ask(sleep=True, slot="", name="sleep")
    pass_gate(scope, record, Digests("", "", ""), units.seconds(duration), {}, {})


def pass_gate(
    scope: scopes.Scope,
    record: r.Ask,
    digests: Digests,
    timeout_s: float | None,
    question: dict[str, Encoded],
    fallback: dict[str, Encoded],
    look: Callable[[r.Ask], bool] | None = None,
) -> str:
    """Return the gate's slot once it has an answer, and park until then."""
    run, caller = scope.run, scope.enter()
    stem = (
        scopes.escaped(record.name) if caller is scope.owner else scope.stem(record.name, digests)
    )
    record.slot = slot = scope.slot(caller, stem)
    record.digest, record.alike = (
        digests.spelled,
        digests.alike * (digests.alike != digests.spelled),
    )
    record.deadline = None if timeout_s is None else clock.now() + timeout_s
    scope.match(slot, r.Ask, digests)
    scope.go_on(caller)
    try:
        if slot not in run.recorded:
            run.stamp(record)
        if not settled(
            run, record, question, fallback, cancellable=scope.is_cancellable(caller), look=look
        ):
            raise Parked
    except Parked:
        raise scope.park(caller) from None
    run.pass_gate(slot)
    if run.answers[slot].cancelled:
        scope.cancelled(caller, run.answers[slot].at)
        catching.raise_from(run.id, slot, calls.cancellation(run))
    return slot


def settled(
    run: Run,
    record: r.Ask,
    question: dict[str, Encoded],
    fallback: dict[str, Encoded],
    *,
    cancellable: bool = False,
    look: Callable[[r.Ask], bool] | None = None,
) -> bool:
    """Put a question unless it has been put, and tell whether it has its answer.

    `look` finds and records the answer of a gate that waits for children or messages.
    """
    slot = record.slot
    if slot in run.answers:
        return True
    asked = run.recorded.get(slot)
    if not isinstance(asked, r.Ask):
        run.go_live(is_late=run.has_ended)
        asked = run.commit(record, question)
        assert asked is not None
    if run.lease is None and look:  # a rehearsal stands where the run does
        run.waiting.append(asked)
        return False
    if look:
        run.go_live(is_late=run.has_ended)
    cancelled = cancellable and bool(run.state.unwind)
    if cancelled and family.unwinding_first(run.root, run.id, asked):
        run.waiting.append(asked)
        run.lets_children_unwind = True
        return False
    if asked.children and not cancelled and asked.at < run.state.unwind:
        # Cleanup, and cancelled again. Asking anew shows that the cancel is no reason to wake it.
        record.deadline = asked.deadline
        asked = run.commit(record, question) or asked
    is_over = asked.deadline is not None and clock.now() >= asked.deadline
    if look and not cancelled and look(asked):
        return True
    if cancelled or is_over:
        run.go_live(is_late=run.has_ended)
        answer = r.Answer(timed_out=not cancelled, cancelled=cancelled, slot=slot, name=asked.name)
        values = {} if cancelled else fallback
        if run.commit(answer, values, lambda record, now: record if slot in now.asked else None):
            return True
    run.waiting.append(asked)
    return False
