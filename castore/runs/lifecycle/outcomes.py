"""The record that ends an attempt: done, parked, failed, stalled or held."""

from contextlib import suppress
from functools import partial
from typing import Any

from castore import units
from castore.errors import Abort, Cancelled, Conflict, Error, Held, Waiting
from castore.runs import policy
from castore.runs.replay import catching, failures, interruptions
from castore.runs.replay.run import Run
from castore.runs.replay.scopes import Scope
from castore.schema import records as r
from castore.schema import status
from castore.schema.records import State
from castore.storage import access
from castore.storage.content.reading import Reader
from castore.storage.log.commit import commit
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.system import clock, host
from castore.text import quoted, storable
from castore.threads.claims import Lease
from castore.values import decoding, encoding
from castore.views import diagnosis
from castore.views.questions import open_questions


def conclude(scope: Scope, result: Any, error: BaseException | None) -> Any:
    """Record how the handler ended. Returns its result, or raises what its caller should see."""
    run = scope.run
    run.closed = run.has_ended = True
    try:
        if run.fatal is None:
            if run.exit and not interruptions.is_interruption(run.interruption or run.exit):
                error = run.exit if error else None
            elif run.is_interrupted(error) and run.interruption:
                raise _Ended(_pause(run, run.interruption))
            _end_unless_failed(scope, error)
            if error is None:
                return _finish(run, result)
    except _Ended as ended:
        error = ended.error
    except Error as problem:
        error = _fail(scope, run.doom(problem))
    else:
        error = _fail(scope, run.fatal or error or AssertionError())
    return failures.raise_again(error)


class _Ended(Exception):
    """The outcome is recorded, and `error` is for the caller."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _finish(run: Run, result: Any) -> Any:
    run.check_all_used()
    encoded = encoding.encode(result, f"the result of {run.job.path!r}")
    result = decoding.decode(encoded)
    run.commit(r.Done(), {"result": encoded}, lambda done, now: status.mark(done, now, "finish"))
    return result


def _pause(run: Run, interruption: BaseException) -> BaseException:
    with suppress(Error):  # the next beat finds it dead; the caller must still stop
        run.commit(r.Park(), None, lambda park, now: status.mark(park, now, "pause"))
        run.with_log(lambda log: hold_unsettled(run.root, log, "it was interrupted"))
    return interruption


def _end_unless_failed(scope: Scope, error: BaseException | None) -> None:
    """Raises _Ended for a run that is parked, cancelled or aborted."""
    run = scope.run
    errors = list(interruptions.leaves(error)) if error else []
    if scope.parked or run.waiting or run.paused:
        scope.failures.record()
        run.commit(r.Park(), None, partial(_parked, run))
        raise _Ended(run.with_log(lambda log: waiting(run.root, log)))
    if error is None:
        scope.failures.record()
    abort = next((each for each in errors if isinstance(each, Abort)), None)
    undone = run.unwound and all(isinstance(each, Cancelled) for each in errors)
    if undone or (run.state.unwind and not run.unwound and error and _replays(scope, error)):
        asked = run.unwind or r.Unwind(by=host.worker())
        cancel = r.Cancel(by=asked.by, why=asked.why)
        run.commit(cancel, None, lambda record, now: status.mark(record, now, "cancel"))
        raise _Ended(run.with_log(cancelled))
    if abort and not run.state.unsettled:
        record = r.Aborted(by=host.worker(), why=failures.describe(abort).message)
        values = {"error": failures.capture(abort)}
        run.commit(record, values, lambda record, now: status.mark(record, now, "abort"))
        raise _Ended(abort)


def _parked(run: Run, record: r.Park, state: State) -> r.Park:
    answered = any(ask.slot not in state.asked for ask in run.waiting)
    if run.paused or answered or (state.unwind and not run.unwound):
        return status.mark(record, state, "pause")
    deadlines = [ask.deadline for ask in run.waiting if ask.deadline is not None]
    return status.mark(record, state, "wait", min(deadlines, default=None))


def hand_back(root: Root, name: str, lease: Lease) -> None:
    """Pause an attempt that was interrupted before its handler began, or as it ended."""

    def decide(log: Log) -> r.Park | None:
        lease.check(log)
        return status.mark(r.Park(), log.state, "pause")

    if lease.active and lease.attempt is not None:
        with suppress(Error):  # it has an outcome after all; or the next beat finds it dead
            access.existing(root, name, lambda log: commit(root, log, decide))


def _replays(scope: Scope, error: BaseException) -> bool:
    """Whether the error is a recorded outcome, which another attempt would only raise again."""
    slot, is_its_own = catching.source_of(scope.run, error)
    return is_its_own and slot in scope.run.recorded and slot not in scope.failures.uncaught()


def _fail(scope: Scope, error: BaseException) -> BaseException:
    run, described = scope.run, failures.describe(error)
    slot, recorded = catching.source_of(run, error)[0], _replays(scope, error)
    forget = [] if run.fatal else scope.failures.uncaught()

    def adjust(record: r.Fail, state: State) -> r.Fail:
        delay_s = policy.delay_after(run.job.retry, state.failures + 1, error)
        if state.unwind and not run.unwound and slot and not run.fatal:
            return status.mark(record, state, "fail", clock.now())  # it has yet to clean up
        if delay_s is None or recorded:
            return status.mark(record, state, "give up")
        return status.mark(record, state, "fail", clock.now() + delay_s)

    try:
        for step in (run.recorded[each] for each in forget if each in run.once):
            run.commit(r.Intent(True, slot=step.slot, name=step.name, digest=step.digest))
        run.commit(
            r.Fail(described, run.attempt, host.worker(), slot, recorded, forget), None, adjust
        )
        how = f"{described.type}: {described.message}"
        run.with_log(lambda log: hold_unsettled(run.root, log, how))
    except Error as problem:
        if not isinstance(problem, Conflict) and not isinstance(error, Error):
            failures.add_note(error, f"castore could not record this failure: {problem}")
    return error


def record_death(root: Root, log: Log) -> None:
    """Count the attempt of a worker that died. The caller holds the claim, which proves it."""

    def decide(log: Log) -> r.Fail | None:
        state = log.state
        if state.status != "running":
            return None
        worker = next((each.worker for each in log.backwards() if isinstance(each, r.Attempt)), "")
        died = r.Failure("WorkerDied", f"worker {worker} ended without a word")
        record = r.Fail(died, state.attempt, worker)
        if state.failures + 1 >= log.get(state.job, r.Stage).retry.attempts:
            return status.mark(record, state, "give up")
        at_once = min(state.time, clock.now() - 1)  # a crash is a pause
        return status.mark(record, state, "fail", at_once)

    if log.state.status == "running":
        commit(root, log, decide)
    hold_unsettled(root, log, "its worker stopped inside it")


def hold_unsettled(root: Root, log: Log, how: str) -> None:
    """Hold a run that has begun a `once` step and has no outcome for it."""

    def decide(log: Log) -> r.Hold | None:
        state = log.state
        if not state.unsettled or (state.cause and isinstance(log.record_at(state.cause), r.Hold)):
            return None
        why = f"outcome unknown for step {next(iter(state.unsettled))!r}: {how}"
        return status.mark(r.Hold(why=storable(why)), state, "hold")

    if log.state.unsettled:
        commit(root, log, decide)


def held(root: Root, log: Log) -> Held:
    about = diagnosis.info(root, log)
    return Held(f"thread {log.name!r} is held: {about.cause}", hint=about.fix)


def waiting(root: Root, log: Log) -> Waiting:
    questions = open_questions(root, log)
    if log.state.status == "waiting" and questions:
        gate = f"{quoted(log.name)} {quoted(questions[0].id)}"
        return Waiting(
            f"thread {log.name!r} is waiting for an answer to {questions[0].name!r}",
            hint=f"`castore answer {gate} --yes`, or thread.answer(), then run it again",
            questions=questions,
        )
    until = log.state.due
    what = "is paused" if until is None else f"sleeps until {units.show_time(until)}"
    return Waiting(f"thread {log.name!r} {what}", hint="run it again, or leave it to a beat")


def cancelled(log: Log) -> Cancelled:
    record = log.get(log.state.outcome, r.Cancel)
    return Cancelled(
        f"thread {log.name!r} was cancelled by {record.by}: {record.why or 'no reason given'}",
        hint="use another thread name, or go on from one of its steps with `castore fork`",
    )


def recorded_result(root: Root, log: Log) -> Any:
    """What a finished run gave, or an operator gave for it."""
    record, reader = log.record_at(log.state.outcome), Reader(log, root.values)
    if isinstance(record, r.Cancel):
        raise cancelled(log)
    if isinstance(record, r.Aborted):
        raise failures.rebuild(decoding.load(reader, reader.locate(record, "error")), (Abort,), "")
    return decoding.load(reader, reader.locate(record, "result")) if record.values else None
