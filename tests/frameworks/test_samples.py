"""The samples that need a framework."""

import re
from pathlib import Path

import pytest

from tests.conftest import REPO
from tests.helpers import python

pytestmark = pytest.mark.slow


def test_the_training_pages_framework_samples_run(store):
    for name in ("lightning", "transformers", "accelerate"):
        pytest.importorskip(name)
    blocks = re.findall(r"(?ms)^```py\n(.*?)^```", (REPO / "docs/training.md").read_text())
    assert len(blocks) == 4
    Path("samples.py").write_text("\n".join([*blocks, "print(len(store.threads()), 'threads')"]))
    python("samples.py", "--crash", code=-9)
    said = python("samples.py").stdout
    assert said.startswith("starting after step 6")
    assert said.endswith("4 threads\n")


def test_the_training_example_ends_with_the_same_weights():
    pytest.importorskip("torch")
    said = python(REPO / "examples/training.py").stdout
    assert "stopped: starting at epoch 8" in said
    assert "the same weights" in said
