"""`demo`."""

import os
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from itertools import count

import click

from castore import demo as pipeline
from castore import units
from castore.cli import common, output
from castore.errors import Error, UsageError
from castore.store import Store


@click.command()
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False))
@click.option("--samples", is_flag=True, help="Instead, leave threads of every kind to look at.")
@common.json_option
def demo(folder: str | None, samples: bool, as_json: bool) -> None:
    """Kill a real pipeline part-way, resume it, and compare.

    It indexes the words in FOLDER, by default Python's standard library. The store is
    ./castore-demo, unless -C names one.
    """
    where = common.given_root() or "castore-demo"
    if samples and folder:
        raise UsageError("--samples takes no folder", hint="name the store with -C ROOT")
    if samples:
        _leave_samples(where, as_json)
        return
    folder = os.path.abspath(folder or sysconfig.get_path("stdlib"))
    files = len(pipeline.find_files(folder))
    if not files:
        raise UsageError(f"{folder} holds no files to index", hint="name a folder with some text")
    store = Store(where)
    names = (f"index-{n}" if n > 1 else "index" for n in count(1))
    name = next(
        n for n in names if not (store.thread(n).exists or store.thread(f"{n}-whole").exists)
    )
    steps = 1 + min(pipeline.BATCHES, files)

    def tell(text: str = "") -> None:
        if not as_json:
            output.say(output.paint(text))
            sys.stdout.flush()

    tell(f"Indexing the words of {files:,} files in {folder}, in {steps} steps.")
    first, first_s = _run(store, name, folder, kill_at=steps * 3 // 5 + 1)
    recorded = sum(each.kind == "step" for each in store.thread(name).history())
    tell(
        f"  1. Killed with SIGKILL inside step {first}, after {units.show_duration(first_s)}; "
        f"{recorded} steps are on disk."
    )
    second, second_s = _run(store, name, folder)
    reused, redone = steps - second, first + second - steps
    tell(
        f"  2. Resumed in {units.show_duration(second_s)}: "
        f"{reused} steps reused, {redone} redone, {second - redone} new."
    )
    whole, whole_s = _run(store, f"{name}-whole", folder)
    result = store.thread(name).result()
    same = result == store.thread(f"{name}-whole").result()
    verdict = f"the same index of {result['words']:,} words" if same else "ANOTHER RESULT"
    tell(
        f"  3. An uninterrupted run of {whole} steps took {units.show_duration(whole_s)} "
        f"and gave {verdict}."
    )
    tell()
    for line in _tree(where, store, name):
        tell(line)
    tell()
    tell("Try next:")
    for command in (
        "ls",
        f"log {name} --oneline",
        f"log {name} --timing",
        f"show {name} --at 3",
        "verify",
        "report",
        "demo --samples",
    ):
        tell(f"  {output.program(where)} {command}")
    if as_json:
        output.say_json(
            {
                "root": store.root,
                "thread": name,
                "files": files,
                "steps": steps,
                "reused": reused,
                "redone": redone,
                "same": same,
            }
        )
    if not same:
        raise Error("the two results differ", hint=f"did a file in {folder} change meanwhile?")


def _leave_samples(where: str, as_json: bool) -> None:
    from castore.demo import samples

    samples.fill(store := Store(where))
    threads = len(store.threads())
    if as_json:
        output.say_json({"root": store.root, "threads": threads, "app": samples.APP})
        return
    output.say(output.paint(f"{where} has {threads} threads of a made-up shop. Try next:"))
    for command in ("ui", "status", f"daemon --app {samples.APP}"):
        output.say(output.paint(f"  {output.program(where)} {command}"))


def _run(store: Store, thread: str, folder: str, kill_at: int = 0) -> tuple[int, float]:
    """Run the pipeline in a child. Returns how many steps it began, and how long it took."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "castore",
        "-C",
        store.root,
        "run",
        "castore.demo:build_index",
    ]
    started, begun = time.perf_counter(), 0
    with subprocess.Popen(
        [*command, f"folder={folder}", "--thread", thread, "--json"],
        env=os.environ | {pipeline.TRACE: str(kill_at)},
        stdout=subprocess.PIPE,
    ) as child:
        for line in child.stdout or ():
            begun += line == b"step\n"
            if kill_at and begun == kill_at:
                child.kill()
    if child.returncode != (-9 if kill_at else 0):
        raise Error(f"the pipeline ended with status {child.returncode}", hint="its error is above")
    return begun, time.perf_counter() - started


def _tree(where: str, store: Store, name: str) -> Iterator[str]:
    folder = store.thread(name).info().folder
    path = os.path.join(store.root, folder)
    blobs = os.path.join(path, "blobs")
    sizes = [entry.stat().st_size for entry in os.scandir(blobs)] if os.path.isdir(blobs) else []
    with open(os.path.join(path, "manifest.jsonl"), "rb") as manifest:
        lines = sum(1 for _ in manifest)
        size = manifest.tell()
    yield f"{os.path.join(where, 'bonds')}/"
    yield "  config.toml"
    yield f"  threads/{name} -> ../{folder.removeprefix('bonds/')}"
    yield f"  {folder.removeprefix('bonds/')}/"
    yield f"    manifest.jsonl   {lines} records, {units.show_size(size)}"
    if sizes:
        yield f"    blobs/           {len(sizes)} zstd files, {units.show_size(sum(sizes))}"
