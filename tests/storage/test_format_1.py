"""A store that the first release wrote opens, verifies and resumes."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import castore
from castore.storage import access
from castore.storage.content.reading import Reader
from tests import frozen_app as app
from tests.conftest import REPO
from tests.helpers import bonds, python
from tests.values.test_codec import exact
from tools import read_store

RECIPE_FIELDS = "type size hash json raw zstd blobs index sources splice delta same key"
KINDS = """thread summary seal move save pin stage attempt intent step ask answer fail park done
stall notified hold unresolved retry break resolve cancel fork pruned repaired checkpoint writes"""


def unpack(format, clock):
    subprocess.run(["tar", "xzf", REPO / f"tests/data/format-{format}.tar.gz"], check=True)
    store = castore.Store("store", create=False)
    clock.time = store.thread("graph").info().updated.timestamp() + 60
    app.ran.clear()
    return store


@pytest.fixture
def frozen(clock):
    return unpack(1, clock)


def test_it_has_every_kind_of_record_recipe_and_status(frozen):
    lines = (
        line
        for path in bonds(frozen).glob("threads/*/manifest*")
        for line in path.read_bytes().splitlines()
    )
    records = [json.loads(line) for line in lines if line.endswith(b"}")]
    assert {record["kind"] for record in records} == set(KINDS.split())
    fields = {
        field
        for record in records
        for value in record.get("values", {}).values()
        for field in value
    }
    assert fields == set(RECIPE_FIELDS.split())
    assert any(record.get("hidden") for record in records)
    statuses = {thread.name: thread.status for thread in frozen.threads()}
    for name in (
        "pending",
        "failed",
        "unresolved",
        "stalled",
        "held",
        "done",
        "resolved",
        "cancelled",
    ):
        assert statuses[name] == name
    assert (statuses["running"], statuses["parked"], statuses["grown"]) == (
        "failed",
        "waiting",
        "open",
    )


def test_it_verifies_and_its_values_are_whole(frozen):
    assert [(each.thread, each.problem) for each in frozen.verify()] == [("torn", "torn")]
    state = frozen.thread("Values \udcff").load(at="first")
    assert np.array_equal(state.pop("array"), app.ARRAY)
    assert state.pop("huge") == bytes(app.HUGE_BYTES)
    assert exact(state) == exact(app.VALUES)
    assert [each["log"] for each in frozen.thread("grown").history()] == [
        app.text(n) for n in range(209, 99, -1)
    ]
    assert frozen.thread("grown").load(at="early")["log"] == app.text(102)
    assert frozen.thread("forked").load() == {"log": app.text(101), "same": 1}
    for name, kept in {
        "pruned": [3],
        "sealed": [3],
        "repaired": [2, 1],
        "torn": [4, 3, 2, 1],
    }.items():
        assert [each["n"] for each in frozen.thread(name).history()] == kept
    frozen.thread("files").extract("out")
    assert Path("out/tree/link").read_text() == "text"
    assert os.access("out/tree/run", os.X_OK)
    assert (frozen.thread("done").result(), frozen.thread("resolved").result()) == ({"n": 1}, 7)


def test_its_work_resumes(frozen):
    frozen.thread("parked").answer("approve", True)
    frozen.thread("graph").answer("interrupt", "this one")
    report = frozen.beat([app.ship, app.quick, graph := app.graph_handler()])
    assert (report.outcomes, report.problems) == ({"done": 4}, [])
    assert app.ran == ["fetch 1", "pay"]  # of `pending` and `parked`: nothing recorded ran again
    *found, paid = frozen.thread("parked").result()
    assert found == [[{"n": 1}, {"n": 2}], ["a", "b"], [1, 2], "KeyError(-1)", "yes"]
    assert paid == "paid 100 with 7f0e9c7df327c9fb34af73486e512ea6"
    assert frozen.run(graph, None, thread="graph") == {
        "mode": "this one",
        "delta": ["x" * 50, 1, "x" * 50, 3],
    }
    assert frozen.thread("grown").save({}).op == 111
    assert [each for each in frozen.verify() if each.level == "damage"] == []


def test_the_standalone_reader_recovers_every_value(frozen):
    def every_value(log):
        reader = Reader(log)
        return {
            (r.at, key): reader.read(reader.locate(r, key))
            for r in log.records()
            for key in r.values
        }

    for thread in frozen.threads():
        theirs = read_store.Thread(Path(frozen.root, thread.info().folder))
        for (at, key), data in access.existing(frozen._root, thread.name, every_value).items():
            assert theirs.value(at, key) == data
    script = REPO / "tools/read_store.py"
    assert json.loads(python(script, "store/bonds/threads/grown", "log", 70).stdout) == app.text(
        169
    )
    assert "import castore" not in script.read_text()
    assert "from castore" not in script.read_text()
