"""The record that ends an attempt: done, parked, failed, stalled or held."""

from contextlib import suppress
from typing import Any

from castore import units
from castore.errors import Cancelled, Conflict, Error, Held, Waiting
from castore.runs import policy
from castore.runs.replay import failures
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
    run.closed = True
    interrupted, parked = (
        isinstance(error, KeyboardInterrupt) or type(error).__name__ == "CancelledError",
        False,
    )
    try:
        if not run.fatal and (scope.parked or run.waiting or run.paused or interrupted):
            if not interrupted:
                scope.record_caught()
            _park(run, run.paused or interrupted)
            if not interrupted:
                error = access.existing(run.root, run.name, lambda log: waiting(run.root, log))
            parked = True
        elif not run.fatal and error is None:
            scope.record_caught()
            run.check_all_used()
            plain = encoding.encode(result, f"the result of {run.job.path!r}")
            result = decoding.decode(plain)
            run.commit(
                r.Done(), {"result": plain}, lambda done, now: status.mark(done, now, "finish")
            )
            return result
    except Error as problem:
        run.doom(problem)
    error = run.fatal or error
    assert error is not None
    if not parked:
        _fail(run, error)
    raise error


def _park(run: Run, paused: bool) -> None:
    def adjust(record: r.Park, state: State) -> r.Park:
        if paused or any(ask.slot not in state.asked for ask in run.waiting):
            return status.mark(record, state, "pause")
        deadlines = [ask.deadline for ask in run.waiting if ask.deadline is not None]
        return status.mark(record, state, "wait", min(deadlines, default=None))

    run.commit(r.Park(), None, adjust)


def hand_back(root: Root, name: str, lease: Lease) -> None:
    """Pause an attempt that was interrupted before its handler began, or as it ended."""

    def decide(log: Log) -> r.Park | None:
        lease.check(log)
        return status.mark(r.Park(), log.state, "pause")

    if lease.active and lease.attempt is not None:
        with suppress(Error):  # it has an outcome after all; or the next beat finds it dead
            access.existing(root, name, lambda log: commit(root, log, decide))


def _fail(run: Run, error: BaseException) -> None:
    slot, recorded = _blame(run, error)
    described = failures.describe(error)

    def adjust(record: r.Fail, state: State) -> r.Fail:
        # A recorded failure would only be replayed, so there is no use in trying again.
        delay_s = policy.delay_after(run.job.retry, state.failures + 1, error)
        if delay_s is None or recorded:
            return status.mark(record, state, "give up")
        return status.mark(record, state, "fail", clock.now() + delay_s)

    try:
        run.commit(r.Fail(described, run.attempt, host.worker(), slot, recorded), None, adjust)
        how = f"{described.type}: {described.message}"
        run.with_log(lambda log: hold_unsettled(run.root, log, how))
    except Error as problem:
        if not isinstance(problem, Conflict) and not isinstance(error, Error):
            error.add_note(f"castore could not record this failure: {problem}")


def _blame(run: Run, error: BaseException | None) -> tuple[str, bool]:
    """The step that an error came from, and whether it is that step's recorded outcome."""
    for depth in range(20):
        if found := run.blame.get(id(error)):
            return found[1], found[2] and not depth
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif error:
            error = error.__cause__ or error.__context__
    return "", False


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


def recorded_result(root: Root, log: Log) -> Any:
    """What a finished run gave, or an operator gave for it."""
    record = log.record_at(log.state.outcome)
    if isinstance(record, r.Cancel):
        raise Cancelled(
            f"thread {log.name!r} was cancelled by {record.by}: {record.why or 'no reason given'}",
            hint="use another thread name, or go on from one of its steps with `castore fork`",
        )
    reader = Reader(log, root.values)
    return decoding.load(reader, reader.locate(record, "result")) if record.values else None
