"""`save` and `extract`."""

import os
import stat
from pathlib import Path

import pytest

import castore
from castore.storage.content.packing import Encoded


def describe(top):
    found = {}
    for path in Path(top).rglob("*"):
        what = (
            os.readlink(path)
            if path.is_symlink()
            else path.is_dir() or (path.read_bytes(), bool(path.stat().st_mode & stat.S_IXUSR))
        )
        found[path.relative_to(top)] = what
    return found


def test_a_tree_comes_back_as_it_was(cli):
    os.makedirs("tree/deep/empty")
    for name in ("a b", "é", "back\\x41slash", "new\nline", os.fsdecode(b"latin-\xe9"), "deep/run"):
        Path("tree", name).write_bytes(os.fsencode(name))
    Path("tree/none").touch()
    Path("tree/big").write_bytes(os.urandom(5_000_000))
    os.chmod("tree/deep/run", 0o755)
    os.symlink("/nowhere", "tree/dangling")
    os.symlink("deep", "tree/shortcut")
    cli("save", "t", "tree/", "--pin", "v1")
    Path("tree/later").touch()
    cli("save", "t", Path("tree").absolute())
    cli("extract", "t", "out")
    assert describe("out/tree") == describe("tree")
    assert "already exists" in cli("extract", "t", "out", "--at", "v1", code=1).stderr
    cli("extract", "t", "out", "--at", "v1", "--force")
    assert cli("cat", "t", "tree/big").stdout_bytes == Path("tree/big").read_bytes()
    assert cli("diff", "t").output.startswith("+ tree/later: ")


def test_saving_the_folder_that_holds_the_store_leaves_the_store_out(cli):
    Path("f").write_text("x")
    cli("save", "t", ".", root=None)
    assert castore.Store(".").thread("t").load() == {"f": b"x"}


@pytest.mark.parametrize(
    "key", ["../escaped", "a/../../escaped", "/escaped", "\\x2e./escaped", "a//b"]
)
def test_a_stored_name_cannot_lead_outside(store, key):
    store.thread("t").save({"fine": b"", key: b"x"})
    with pytest.raises(castore.UsageError, match="outside"):
        store.thread("t").extract("out")
    assert os.listdir() == ["store"]


def test_a_symlink_cannot_lead_outside(store):
    os.mkdir("outside")
    Path("outside/kept").write_text("kept")
    store.thread("t")._save(
        {"link": Encoded("symlink", b"../outside"), "link/f": Encoded("file", b"x")}, None, {}
    )
    with pytest.raises(castore.StorageError):
        store.thread("t").extract("out")
    os.symlink("../outside/kept", "out/f")
    store.thread("u").save({"f": b"new"})
    store.thread("u").extract("out", overwrite=True)
    assert describe("outside") == {Path("kept"): (b"kept", False)}


def test_what_cannot_be_saved_as_files(store, cli):
    os.makedirs("a"), os.makedirs("b")
    Path("a/f").touch(), Path("b/f").touch()
    assert (
        "both be saved"
        in cli("save", "t", Path("a/f").absolute(), Path("b/f").absolute(), code=2).stderr
    )
    os.mkfifo("a/pipe")
    assert "pipe" in cli("save", "t", "a", code=2).stderr
    assert not store.thread("t").exists


def test_a_file_that_changes_while_it_is_read_is_refused(store):
    Path("f").write_bytes(b"x" * 100)
    with pytest.raises(castore.Conflict, match="changed"):
        store.thread("t").save_files("f", progress=lambda *_: Path("f").write_bytes(b"y"))
    assert store.thread("t").load() is None


def test_a_link_that_leads_outside_is_warned_of_or_followed(store, cli):
    Path("hub/snapshot/sub").mkdir(parents=True)
    Path("hub/blob").write_text("weights")
    Path("hub/snapshot/config").write_text("{}")
    os.symlink("../blob", "hub/snapshot/model")
    os.symlink("../config", "hub/snapshot/sub/inside")
    said = cli("save", "t", "hub/snapshot").stderr
    assert "1 link points to is not saved (hub/snapshot/model)" in said
    assert cli("save", "t", "hub").stderr == ""
    assert cli("save", "t", "hub/snapshot", "--dereference").stderr == ""
    store.thread("t").extract("out")
    assert not Path("out/hub/snapshot/model").is_symlink()
    assert Path("out/hub/snapshot/model").read_text() == "weights"


@pytest.mark.parametrize(("target", "says"), [("..", "leads back"), ("gone", "can't read")])
def test_a_link_that_cannot_be_followed_saves_nothing(store, target, says):
    Path("top/sub").mkdir(parents=True)
    os.symlink(target, "top/sub/link")
    with pytest.raises(castore.Error, match=says):
        store.thread("t").save_files("top", dereference=True)
    assert not store.thread("t").exists
