"""Inside a run, a pre-emption is a pause: the loop saves, and its early result is not recorded."""

import asyncio
import os
import signal
import threading
from typing import TypedDict

import pytest

import castore
from tests.helpers import note, notes, wait_for

EPOCHS = 4


def loop(store, stop):
    """The scheduler's warning comes in the second epoch."""
    model = store.thread("model")
    epoch = (model.load() or {"epoch": 0})["epoch"]
    while epoch < EPOCHS and not stop:
        epoch += 1
        if epoch == 2:
            os.kill(os.getpid(), signal.SIGUSR1)
            wait_for(lambda: "no signal" not in repr(stop))
    model.save({"epoch": epoch})
    return epoch


@pytest.fixture
def fit(store):
    def fit(_=None):
        with castore.preemption() as stop:
            return loop(store, stop)

    before = signal.getsignal(signal.SIGUSR1)
    yield fit
    assert signal.getsignal(signal.SIGUSR1) is before


@castore.step
def publish(epoch):
    note(epoch)
    return epoch


def assert_pauses_and_goes_on(store, run):
    with pytest.raises(castore.Waiting, match="pre-empted"):
        run()
    about = store.thread("t").info()
    assert (about.failures, store.thread("model").load(), notes()) == (0, {"epoch": 2}, [])
    assert (run(), notes()) == (EPOCHS, [str(EPOCHS)])


def raising(fit):
    def strict():
        if (epoch := fit()) < EPOCHS:
            raise RuntimeError("stopped early")
        return epoch

    return castore.step(retry=castore.Retry(attempts=3, delay=0))(strict)()


WAYS = {
    "a step": lambda fit: castore.step(fit)(),
    "a timed step": lambda fit: castore.step(timeout="1h")(fit)(),
    "a cached step": lambda fit: castore.step(cache=True, version=1)(fit)(),
    "a map": lambda fit: castore.map(lambda n: n and castore.step(fit)(), [0, 1])[1],
    "the handler": lambda fit: fit(),
    "a child": lambda fit: castore.gather([castore.spawn(castore.handler("fit")(fit))])[0],
    "a run inside a step": lambda fit: castore.step(name="outer")(
        lambda: castore.Store("store").run(castore.handler("fit")(fit), thread="inner")
    )(),
    "a step that raises": raising,
}


@pytest.mark.parametrize("way", WAYS)
def test_half_a_training_is_never_published(store, fit, way):
    job = castore.handler("job")(lambda: publish(WAYS[way](fit)))
    assert_pauses_and_goes_on(store, lambda: store.run(job, thread="t"))


@pytest.mark.parametrize("is_async", [True, False])
def test_off_the_thread_of_an_event_loop(store, fit, is_async):
    @castore.step
    async def afit():
        return await asyncio.to_thread(fit)

    async def ajob():
        return publish(await afit())

    job = castore.handler("job")(ajob if is_async else lambda: publish(castore.step(fit)()))
    assert_pauses_and_goes_on(store, lambda: asyncio.run(store.arun(job, thread="t")))


def test_a_flag_from_outside_that_a_bare_thread_reads(store):
    @castore.step
    def fit():
        thread = threading.Thread(target=loop, args=[store, stop])
        thread.start()
        thread.join()
        return store.thread("model").load()["epoch"]

    def run():
        nonlocal stop
        with castore.preemption() as stop:
            return store.run(castore.handler("job")(lambda: publish(fit())), thread="t")

    stop = None
    assert_pauses_and_goes_on(store, run)


def test_a_step_that_never_saw_the_flag_is_recorded_and_the_run_pauses_after_it(store):
    @castore.step
    def whole():
        with castore.preemption():
            signal.raise_signal(signal.SIGUSR1)
        store.thread("model").save({"epoch": 2})
        note("ran", "whole")
        return EPOCHS

    job = castore.handler("job")(lambda: publish(whole()))
    assert_pauses_and_goes_on(store, lambda: store.run(job, thread="t"))
    assert notes("whole") == ["ran"]


def test_a_once_step_that_stopped_early_is_held(store, fit):
    with pytest.raises(castore.Waiting):
        store.run(castore.handler("job")(lambda: castore.step(once=True)(fit)()), thread="t")
    assert store.thread("t").status == "held"


@pytest.mark.slow
def test_a_graphs_node_runs_again(store, fit):
    graphs = pytest.importorskip("langgraph.graph")
    from castore.langgraph import CastoreSaver, handler

    builder = graphs.StateGraph(TypedDict("State", {"epoch": int}))
    builder.add_node("fit", lambda _: {"epoch": fit()}).add_edge(graphs.START, "fit")
    builder.add_node("publish", lambda state: note(state["epoch"])).add_edge("fit", "publish")
    job = handler("job", builder.compile(checkpointer=CastoreSaver(store)))
    assert_pauses_and_goes_on(store, lambda: store.run(job, {"epoch": 0}, thread="t")["epoch"])


@pytest.mark.slow
@pytest.mark.parametrize("timeout", [None, "1h"])
def test_a_daemon_that_is_stopped_lets_the_loop_save(store, app, start_daemon, timeout):
    module = app(f"""
        @castore.step(timeout={timeout!r})
        def fit():
            with castore.preemption() as stop:
                note("began")
                wait_for(lambda: stop or notes("go"))
                note("saved" if stop else "ended")
                return "half" if stop else "whole"

        job = castore.handler("job")(lambda: fit())
    """)
    daemon = start_daemon(module, "--workers", 1)
    thread = store.stage("job", thread="t")
    wait_for(notes)
    daemon.terminate()
    assert (daemon.wait(), thread.status, thread.info().failures) == (0, "pending", 0)
    note("", "go")
    start_daemon(module, "--workers", 1)
    assert (thread.result(wait=50), notes()) == ("whole", ["began", "saved", "began", "ended"])
