"""Runs that spawn runs, and wait for them."""

import asyncio

import pytest

import castore
from tests.helpers import command, damage, note, notes, records, reopen

work = castore.step(name="work")(lambda n: note(n) or 2 * n)


@castore.handler("double")
def double(n):
    return work(n)


@castore.handler("adouble")
async def adouble(n):
    await asyncio.sleep(0)
    return work(n)


@castore.handler("patient")
def patient(name="it"):
    try:
        return castore.receive("go")
    except castore.Cancelled:
        castore.step(note)(f"{name} unwinds")
        raise


def waits(store, job, *args, thread="t"):
    with pytest.raises(castore.Waiting) as caught:
        store.run(job, *args, thread=thread)
    return str(caught.value)


def children(store, name="t"):
    return [store.thread(each["child"]) for each in records(store, name, "step") if "child" in each]


def fan_out():
    return castore.gather(castore.spawn(each, n) for n, each in enumerate([double, adouble] * 2))


def in_a_map():
    return castore.map(lambda n: castore.spawn(double, n).result(), range(4))


async def in_tasks():
    async def one(n):
        return castore.spawn(adouble, n).result()

    return await asyncio.gather(*map(one, range(4)))


def through_a_child():
    return castore.spawn(fan_out).result()


@pytest.mark.parametrize("job", [fan_out, in_a_map, in_tasks, through_a_child])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_parent_runs_with_no_daemon(store, job, in_a_loop):
    result = asyncio.run(store.arun(job, thread="t")) if in_a_loop else store.run(job, thread="t")
    assert (result, sorted(notes())) == ([0, 2, 4, 6], list("0123"))
    assert damage(store) == []


def test_a_gather_wakes_its_parent_once(store):
    thread = store.stage(fan_out, thread="t")
    while thread.status != "done":
        assert store.beat([fan_out, double, adouble]).outcomes
    assert len(records(store, "t", "attempt")) == 2


def test_a_parent_and_its_child_share_a_limit_of_one(store):
    one = castore.Limit("one", concurrency=1)
    child = castore.handler("child", limit=one)(lambda: "ran")
    parent = castore.handler("parent", limit=one)(lambda: castore.spawn(child).result())
    assert store.run(parent, thread="t") == "ran"


@pytest.mark.slow
def test_a_kill_between_staging_a_child_and_recording_it_stages_it_once(store, app):
    module = app("""
        from castore.runs.lifecycle.staging import Request
        stage = Request.stage
        Request.stage = lambda self: [stage(self), first_time("stage") and die()][0]
        def child(): return castore.step(note)("ran")
        def job(): return castore.spawn(child).result()
    """)
    command("run", f"{module}:job", "-t", "t", code=-9)
    command("run", f"{module}:job", "-t", "t")
    assert (len(list(store.threads())), notes()) == (2, ["ran"])


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        (lambda child: child.resolve("by hand"), "by hand"),
        (lambda child: child.cancel(), "Cancelled"),
        (lambda child: child.delete(), "NotFound"),
        (lambda child: child.send("go", "sent"), "sent"),
    ],
)
def test_however_a_child_ends_its_parent_goes_on(store, end, expected):
    def job():
        (found,) = castore.gather([castore.spawn(patient)], return_exceptions=True)
        castore.ask("more")
        return type(found).__name__ if isinstance(found, Exception) else found

    waits(store, job)
    end(child := children(store)[0])
    waits(store, job)
    child.delete()  # the parent has its own copy
    store.thread("t").answer("more", True)
    assert reopen(store).run(job, thread="t") == expected


def test_a_childs_abort_is_raised_in_its_parent(store):
    def refuse():
        raise castore.Abort("no stock")

    with pytest.raises(castore.Abort, match="no stock"):
        store.run(lambda: castore.spawn(refuse).result(), thread="t")
    assert [each.status for each in store.threads()] == ["aborted"] * 2


def test_a_stalled_child_is_its_parents_cause(store):
    broken = castore.handler("broken", retry=castore.Retry(attempts=1))(lambda: 1 / 0)
    assert "stalled" in waits(store, lambda: castore.spawn(broken).result())
    assert children(store)[0].name in store.thread("t").info().cause


def race():
    child = castore.spawn(patient)
    winner, value = castore.first(child, "stop", timeout="1h")
    castore.ask("more")
    return "child" if winner is child else winner, value


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("child message timer", ("child", 1)),
        ("message child timer", ("stop", 2)),
        ("timer message child", (None, None)),
    ],
)
def test_first_has_one_winner_however_late_the_run_looks(store, clock, order, expected):
    waits(store, race)
    for event in order.split():
        clock.advance(7200 if event == "timer" else 1)
        if event == "child":
            children(store)[0].resolve(1)
        elif event == "message":
            store.thread("t").send("stop", 2)
    waits(store, race)
    store.thread("t").answer("more", True)
    assert store.run(race, thread="t") == expected


def middle():
    try:
        return castore.spawn(patient, "leaf").result()
    finally:
        castore.step(note)("middle unwinds")


def top():
    castore.spawn(castore.options(patient, detached=True), "detached")
    try:
        return castore.spawn(middle).result()
    finally:
        castore.spawn(double, 9).result()


def test_a_cancel_reaches_descendants_leaves_first_unless_detached(store, clock, monkeypatch):
    monkeypatch.setattr("castore.system.clock.now", lambda: clock.advance(0.01) or clock.time)
    waits(store, top)
    detached, child = children(store)
    (leaf,) = children(store, child.name)
    store.thread("t").cancel()
    times = [records(store, each, "cancel")[0]["time"] for each in (leaf.name, child.name, "t")]
    assert times == [*sorted(set(times))]
    assert (detached.status, notes()) == ("pending", [])


def test_descendants_unwind_before_their_parents(store):
    waits(store, top)
    store.thread("t").cancel(unwind=True)
    with pytest.raises(castore.Cancelled):
        store.run(top, thread="t")
    assert notes() == ["leaf unwinds", "middle unwinds", "9"]


def test_a_second_cancel_leaves_a_cleanups_child_alone(store):
    def job():
        try:
            castore.ask("go")
        finally:
            castore.spawn(patient).result()

    for _ in range(3):
        waits(store, job)
        store.thread("t").cancel(unwind=True)
    children(store)[0].send("go")
    with pytest.raises(castore.Cancelled):
        store.run(job, thread="t")
    assert children(store)[0].status == "done"


def test_a_fork_keeps_the_children_so_far_and_spawns_its_own(store):
    def job():
        return [castore.spawn(double, n).result() for n in (1, 2)]

    store.run(job, thread="t")
    at = records(store, "t", "answer")[0]["op"]
    store.thread("t").fork("f", at=at)
    assert store.run(job, thread="f") == [2, 4]
    ours, theirs = ([each.name for each in children(store, name)] for name in "ft")
    assert (ours[0] == theirs[0], ours[1] == theirs[1], notes()) == (True, False, ["1", "2", "2"])


def test_a_backup_of_a_waiting_family_goes_on(store, tmp_path):
    waits(store, middle)
    store.backup(tmp_path / "copy")
    copy = castore.Store(tmp_path / "copy")
    children(copy)[0].send("go", "on")
    assert (copy.run(middle, thread="t"), damage(copy)) == ("on", [])


@pytest.mark.parametrize(
    ("job", "error"),
    [
        (lambda: castore.gather([1]), castore.UsageError),
        (lambda: castore.first(), castore.UsageError),
        (lambda: castore.first(7), castore.UsageError),
        (lambda: castore.spawn(double), castore.UsageError),
        (lambda: castore.spawn(double, object()), castore.Unstorable),
        (castore.step(name="inside")(lambda: castore.spawn(double, 1)), castore.Diverged),
    ],
)
def test_bad_calls_stage_nothing(store, job, error):
    with pytest.raises(error):
        store.run(job, thread="t")
    assert len(list(store.threads())) == 1
