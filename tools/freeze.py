"""Write a small store with every kind of record, recipe and status: `python -m tools.freeze FILE`.

Run it once for each new format. The stores of released formats are never written again.
"""

import os
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from msgspec.structs import replace

import castore
from castore.runs.replay import failures
from castore.system import clock, fs, host
from tests import frozen_app as app
from tests.helpers import flip, manifest


def plain_threads(store):
    thread = store.thread("Values \udcff")
    thread.save(app.VALUES | {"array": app.ARRAY, "huge": bytes(app.HUGE_BYTES)}, pin="first")
    for n in range(100, 210):
        store.thread("grown").save({"log": app.text(n), "same": "x" * 50}, max_age={"same": "900y"})
    store.thread("grown").pin("early", 3)
    store.thread("grown").fork("forked", at=2, edits={"same": 1}, label="a label")
    os.makedirs("tree/empty")
    Path("tree/file").write_text("text")
    Path("tree/run").touch(0o755)
    os.symlink("file", "tree/link")
    store.thread("files").save_files("tree")
    for name in ("pruned", "sealed", "repaired", "torn"):
        for n in (1, 2, 3):
            store.thread(name).save({"n": n})
    store.prune(["pruned"], keep_last=1)
    flip(path := manifest(store, "repaired"), path.stat().st_size - 30)
    store.verify(["repaired"], repair=True)
    with open(manifest(store, "torn"), "ab") as file:
        file.write(b'{"kind":"sa')
    store.thread("torn").save({"n": 4})


def runs(store):
    for name in ("resolved", "cancelled"):
        store.stage(app.quick, thread=name)
    store.thread("resolved").resolve(7, why="by hand")
    store.thread("cancelled").cancel()
    store.stage("frozen/gone", thread="unresolved")
    store.stage(app.fails, thread="stalled", retry=castore.Retry(attempts=9, delay="900y"))
    store.stage(app.unsure, thread="held")
    store.stage(app.quick, thread="done")
    store.beat([app.fails, app.unsure, app.quick])
    with mock.patch.object(clock, "now", lambda now=clock.now: now() + 90_000):
        store.beat(on_stall=id)
    with suppress(KeyError):
        store.run(app.fails, thread="failed")
    store.stage(app.quick, thread="pending", lane="a", after="done")
    store.thread("pending").retry(break_claim=True)
    if not os.fork():
        store.run(
            castore.handler("frozen/quick")(lambda: [app.fetch(1), os._exit(0)]), thread="running"
        )
    os.wait()
    for answer in ("first", None):
        with suppress(castore.Waiting):
            store.run(app.ship, app.Order("o-17"), thread="parked")
        if answer:
            store.thread("parked").answer(answer, "yes")
    graph = app.graph_handler()
    for mode in ("", "inner"):
        with suppress(castore.Waiting):
            store.run(graph, {"mode": mode, "delta": ["x" * 50]}, thread="graph")
    store.prune(["graph"], keep_last=3)


def main(target):
    describe, target = failures.describe, os.path.abspath(target)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.multiple(host, operator=lambda: "user@host", worker=lambda: "host:1"),
        mock.patch.object(
            failures, "describe", lambda e: replace(describe(e), traceback="Traceback")
        ),
    ):
        os.chdir(scratch)
        store = castore.Store("store")
        plain_threads(store)
        runs(store)
        with (
            mock.patch.object(fs.Dir, "link", side_effect=KeyboardInterrupt),
            suppress(KeyboardInterrupt),
        ):
            store.prune(["sealed"], keep_last=1)  # cut short just after its seal
        with tarfile.open(target, "x:gz") as archive:
            archive.add(
                "store",
                filter=lambda info: info.replace(uid=0, gid=0, uname="", gname="", deep=False),
            )


if __name__ == "__main__":
    main(sys.argv[1])
