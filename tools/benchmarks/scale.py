"""What must not grow with the store. The stores are built without syncs, and measured with them."""

import compileall
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import castore
from tools.benchmarks.harness import benchmark, timed, unsynced
from tools.benchmarks.native import last_number

TOUCH_ALL = """
import os, sys, castore
def used():
    rss = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmRSS" in line)
    return rss * 1024, len(os.listdir("/proc/self/fd"))
store, marks = castore.Store(sys.argv[1]), []
for n in range(100_000):
    store.thread(f"t{n}").load()
    if n + 1 in (10_000, 100_000):
        marks.append(used())
print(marks[1][0] - marks[0][0] if sys.argv[2] == "memory" else marks[1][1])
"""


@castore.handler("parked")
def parked():
    castore.ask("ok")


@benchmark
def long_thread(bench):
    def cold(root, _):
        stores = [castore.Store(root) for _ in range(100)]
        return {"s": timed(lambda: [store.thread("t").load() for store in stores]) / 100}

    with bench.folder() as folder:
        for count in (10_000, 100_000):
            with unsynced():
                thread = castore.Store(folder / str(count)).thread("t")
                for n in range(count):
                    thread.save({"n": n, "note": "unchanged " * 20})
        results = bench.race(
            {
                "castore": lambda _: cold(folder / "100000", _),
                "10,000": lambda _: cold(folder / "10000", _),
            }
        )
    bench.ratio("Cold load of the latest of 100,000 records", results, "10,000", target=1.5)


@benchmark
def many_threads(bench):
    def look(root):
        store = castore.Store(root)
        opening = timed(lambda: [store.thread(f"t{n}").status for n in range(0, 10_000, 20)]) / 500
        return {"s": opening, "beat": timed(lambda: [store.beat([]) for _ in range(50)]) / 50}

    with bench.folder() as folder:
        for count in (10_000, 100_000):
            with unsynced():
                store, job = castore.Store(folder / str(count)), castore.handler("job")(lambda: 1)
                for n in range(count):
                    store.run(job, thread=f"t{n}")
                    if (n + 1) % 2000 == 0:
                        store.beat()
        results = bench.race(
            {
                "castore": lambda _: look(folder / "100000"),
                "10,000": lambda _: look(folder / "10000"),
            }
        )
        bench.ratio("Opening one of 100,000 finished threads", results, "10,000", target=1.5)
        bench.ratio("… an idle beat among them", results, "10,000", "beat", 1.5)
        grown = last_number(TOUCH_ALL, folder / "100000", "memory")
        bench.absolute(
            "… reading each: memory gained after the first 10,000", max(0, grown), "bytes"
        )
        bench.absolute(
            "… and descriptors open at the end",
            last_number(TOUCH_ALL, folder / "100000", "fds"),
            "",
        )


@benchmark
def idle_daemon(bench):
    def cpu_s():
        fields = Path(f"/proc/{daemon.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    with bench.folder() as folder:
        with unsynced():
            store = castore.Store(folder)
            for n in range(10_000):
                with suppress(castore.Waiting):
                    store.run(parked, thread=f"t{n}")
        words = [sys.executable, "-m", "castore", "-C", folder, "daemon", "--app", __name__]
        with subprocess.Popen(words, stderr=subprocess.DEVNULL) as daemon:
            while not (folder / "bonds/beats.jsonl").exists() and daemon.poll() is None:
                time.sleep(0.2)
            before = cpu_s()
            time.sleep(60)
            share = 100 * (cpu_s() - before) / 60
            daemon.terminate()
    bench.absolute("An idle daemon with 10,000 parked runs: share of a core", share, "%", 2)


@benchmark
def ls(bench):
    def process(*words):
        return timed(
            lambda: subprocess.run([sys.executable, *words], stdout=subprocess.DEVNULL, check=True)
        )

    compileall.compile_dir(os.path.dirname(castore.__file__), quiet=1)  # as an install does
    with bench.folder() as folder:
        for n in range(10):
            castore.Store(folder).thread(f"t{n}").save({"n": n})
        extra = sorted(
            process("-m", "castore", "-C", folder, "ls") - process("-c", "") for _ in range(21)
        )
    bench.absolute("`castore ls` on 10 threads, over bare Python", extra[10], "s", 0.15)
