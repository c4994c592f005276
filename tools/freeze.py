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
from castore.storage.content import packing
from castore.system import clock, fs, host
from tests import frozen_app as app
from tests import frozen_app_2 as more
from tests.helpers import flip, manifest


def plain_threads(store):
    thread = store.thread("Values \udcff")
    with mock.patch.object(packing, "_LISTED_BLOBS_MAX", 8):  # an index, without gigabytes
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


def workflows(store):
    parent = store.stage(more.parent, [], thread="parent")
    for number in (1, 2):
        parent.send("note", number, id=str(number))
    for _ in range(4):
        store.beat([more.parent, more.child])
    with suppress(castore.Waiting):
        store.run(more.saga, thread="unwinding")
    store.thread("unwinding").cancel(unwind=True, why="a reason")
    store.stage(castore.options(more.child, delay="900y"), 1, thread="delayed")
    store.schedule("daily", more.child, args=[4], cron="30 2 * * *", zone="Europe/Berlin")


def training(store):
    thread = store.thread("model", keep_last=1, keep_best=castore.Best("loss"))
    thread.label(user="u1")
    state = {"weights": more.WEIGHTS, "many": more.MANY, "table": more.table()}
    for step, loss in enumerate([0.5, 0.25, float("nan")]):
        thread.save(state | {"step": step}, metrics={"loss": loss})


def agents(store):
    from castore.langgraph import CastoreStore

    def say(text, how=store.run, **options):
        how(chat, {"messages": [("user", text)]}, thread="chat", turn=text, **options)

    chat = more.chat_handler()
    say("first"), say("second")
    store.prune(["chat"], keep_last=1)
    say("ask", store.stage, config={"configurable": {"tone": "dry"}})
    with suppress(castore.Waiting):
        say("ask", config={"configurable": {"tone": "warm"}})
    store.stage(chat, {"messages": [("user", "next")]}, thread="chat", if_busy="enqueue")
    memory = CastoreStore(store, index={"dims": 2, "embed": lambda texts: [[1, 0]] * len(texts)})
    for key in ("kept", "deleted"):
        memory.put(("users", "u1"), key, {"text": key}, ttl=10**8)
    memory.delete(("users", "u1"), "deleted")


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
        for part in (workflows, plain_threads, training, runs, agents):
            part(store)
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
