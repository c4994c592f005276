"""A training loop that keeps its last three checkpoints and its best, is killed, and goes on.

python examples/training.py
"""

import os
import signal
import subprocess
import sys
import tempfile

import numpy as np

import castore

EPOCHS = 30


def train(root, name, die_at=None):
    inputs = np.random.default_rng(0).normal(size=(400, 5000))
    targets = inputs[:, :10].sum(axis=1)
    thread = castore.Store(root).thread(name, keep_last=3)
    rng = np.random.default_rng(1)
    state = thread.load() or {
        "epoch": 0,
        "weights": np.zeros(5000),
        "best": np.inf,
        "rng": rng.bit_generator.state,
    }
    rng.bit_generator.state = state["rng"]  # without this, a resume would draw other batches
    print(f"{name}: starting at epoch {state['epoch']}", flush=True)
    for epoch in range(state["epoch"] + 1, EPOCHS + 1):
        batch = rng.choice(300, 100)
        errors = inputs[batch] @ state["weights"] - targets[batch]
        weights = state["weights"] - 2e-4 * inputs[batch].T @ errors
        loss = float(np.mean((inputs[300:] @ weights - targets[300:]) ** 2))
        if epoch == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        pin = "best" if loss < state["best"] else None
        state = {
            "epoch": epoch,
            "weights": weights,
            "best": min(loss, state["best"]),
            "rng": rng.bit_generator.state,
        }
        thread.save(state, pin=pin)
    return thread


if __name__ == "__main__" and sys.argv[1:]:
    train(sys.argv[1], "killed", die_at=17)
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        assert subprocess.run([sys.executable, __file__, root]).returncode == -signal.SIGKILL
        resumed, whole = train(root, "killed"), train(root, "uninterrupted")
        assert np.array_equal(resumed.load()["weights"], whole.load()["weights"])
        print("the same weights; kept epochs", [each["epoch"] for each in resumed.history()])
        print("the best is epoch", resumed.load(at="best")["epoch"])
