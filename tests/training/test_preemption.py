import os
import signal
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import castore


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_lets_the_loop_finish_its_step_and_save(store, app, spawn, sent):
    module = app("""
        thread, stop, state = castore.Store("store").thread("t"), castore.preemption(), {}
        print(flush=True)
        while not stop:
            state["begun"] = state.get("begun", 0) + 1
            time.sleep(0.01)
            state["ended"] = state["begun"]
        thread.save(state | {"by": stop.signal}, background=True)
    """)
    child = spawn(f"{module}.py", stdout=subprocess.PIPE)
    child.stdout.readline()
    child.send_signal(sent)
    assert child.wait() == 0
    state = store.thread("t").load()
    assert (state.get("begun"), state["by"]) == (state.get("ended"), sent)


def test_flags_nest_and_give_the_signals_back():
    before = signal.getsignal(signal.SIGUSR1)
    with castore.preemption() as outer, castore.preemption(signal.SIGUSR1) as inner:
        assert not outer and not inner.is_set()
        signal.raise_signal(signal.SIGUSR1)
        assert outer and inner.is_set()
    assert signal.getsignal(signal.SIGUSR1) is before


def test_a_forked_worker_can_still_be_terminated():
    with castore.preemption() as stop, warnings.catch_warnings(action="ignore"):
        if not (pid := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGTERM
        assert not stop


def test_misuse_changes_no_handler():
    before = signal.getsignal(signal.SIGUSR1)
    with pytest.raises(castore.UsageError, match="no signal that a process can catch"):
        castore.preemption(signal.SIGUSR1, signal.SIGKILL)
    with ThreadPoolExecutor() as pool, pytest.raises(castore.UsageError, match="main thread"):
        pool.submit(castore.preemption).result()
    assert signal.getsignal(signal.SIGUSR1) is before
