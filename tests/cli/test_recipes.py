"""The Slurm script and the systemd unit in the docs, with the real shell and systemd's checker."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import REPO
from tests.helpers import needs, notes, wait_for

pytestmark = pytest.mark.slow


def recipe(language):
    return re.search(rf"(?s)```{language}\n(.*?)```", (REPO / "docs/operating.md").read_text())[1]


@pytest.mark.parametrize(("sent", "asked"), [(signal.SIGUSR1, ["requeue 7"]), (signal.SIGTERM, [])])
def test_the_slurm_script_pauses_the_run_and_resumes_it(app, store, sent, asked):
    source = """
        @castore.step
        def epoch(n):
            note(n)
            time.sleep(60 * (n == 1 and first_time("wait")))

        fit = castore.handler("fit")(lambda: [epoch(n) for n in range(3)])
        """
    app(source, "train")
    Path("fit.sh").write_text(recipe("bash").replace("/shared/work", store.root))
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    os.chmod("scontrol", 0o755)
    path = f"{Path.cwd()}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"SLURM_JOB_ID": "7", "PATH": path}
    with subprocess.Popen(["bash", "fit.sh", "a"], env=env) as job:
        wait_for(lambda: os.path.exists("seen-wait"))
        job.send_signal(sent)
    about = store.thread("fit-a").info()
    assert (about.status, about.failures, notes("asked")) == ("pending", 0, asked)
    subprocess.run(["bash", "fit.sh", "a"], env=env, check=True)
    assert notes() == ["0", "1", "1", "2"]


@needs("systemd-analyze")
def test_systemd_accepts_the_unit():
    unit = recipe("ini").replace("/srv/shop/.venv/bin", str(Path(sys.executable).parent))
    Path("castore.service").write_text(unit)
    checked = subprocess.run(
        ["systemd-analyze", "verify", "./castore.service"], capture_output=True
    )
    assert (checked.returncode, b"castore.service" in checked.stderr) == (0, False)
