"""What real NFS does once in many thousand calls, made to happen at every call on the double."""

import errno
import itertools
import os
from contextlib import suppress

import pytest

import castore
from castore.system import mounts
from tests import faulty
from tests.helpers import bonds, sweep
from tests.storage.test_crashes import bench, big  # noqa: F401


@pytest.fixture(autouse=True)
def on_nfs(monkeypatch):
    monkeypatch.setattr(mounts, "mount_of", lambda _: mounts.Mount("nfs"))


def killed_in_a_folders_rename(test):
    """Make the change, dying in the call that moves its folder. Returns that call's paths."""
    paths = []

    def before(call, args):
        if call == "rename" and os.path.isdir(args[0]) and not os.path.islink(args[0]):
            paths.extend(args)
            test.disk.kill()

    test.disk.before = before
    with pytest.raises(faulty.Killed):
        test.change()
    test.disk.before, test.disk.dead = (lambda *_: None), False
    return paths


def at_call(test, number, fits, action):
    """Returns a list that is filled once `action` has run."""
    calls, hit = itertools.count(), []

    def before(call, args):
        if fits(call, args) and next(calls) == number:
            hit.append(call)
            action()

    test.disk.before = before
    return hit


def look(store):
    with suppress(castore.NotFound):
        store.thread("t").info()


@pytest.mark.parametrize(
    ("change", "then"),
    [
        ("stage", look),
        ("archive", look),
        ("archive when quiet", lambda store: store.thread("t").save(big(3))),
        ("stall", lambda store: store.thread("t").retry()),
        ("delete", look),
    ],
)
def test_a_killed_clients_rename_lands_after_its_locks_are_free(bench, change, then):  # noqa: F811
    for number in sweep(itertools.count(), every=15):
        test = bench(change)
        old, new = killed_in_a_folders_rename(test)

        def land():
            with suppress(OSError):
                test.disk.rename(old, new, src_dir_fd=None, dst_dir_fd=None)  # noqa: B023

        store = castore.Store(test.top / "store")
        hit = at_call(test, number, lambda *_: True, land)
        then(store)
        test.disk.before = lambda *_: None
        land()
        test.check(test.disk.image(test.disk.unsynced(), data=True), test.now(), [], returned=True)
        if not hit:
            assert number > 5
            return


@pytest.mark.parametrize("change", ["stall", "archive"])
def test_a_stale_handle_is_never_taken_for_a_missing_thread(bench, change):  # noqa: F811
    """A client that has cached a folder under its old path can get ESTALE for its new one."""

    def names_the_thread(call, args):
        return call in faulty.READS and str(args[0]).endswith("/t")

    def fail():
        raise faulty.error(errno.ESTALE)

    for number in sweep(itertools.count(), every=15):
        test = bench(change)
        old, new = killed_in_a_folders_rename(test)
        if change == "stall":  # either way, the name now leads nowhere
            test.disk.rename(old, new, src_dir_fd=None, dst_dir_fd=None)
        store = castore.Store(test.top / "store")
        hit = at_call(test, number, names_the_thread, fail)
        assert store.thread("t").exists
        assert (bonds(store) / "threads/t").is_symlink()
        if not hit:
            assert number > 5
            return
