"""An order workflow under a real daemon, which is killed half way.

    python examples/orders.py

It has children, messages, a limit, timeouts, a stream, a priority, an undoing and a schedule.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import castore

warehouse = castore.Limit("warehouse", concurrency=2, rate="20/s")


@castore.step(timeout="10s")
def move_money(order: str, amount: int) -> None:
    """A real provider takes the key, and so acts once even if this step runs twice."""
    Path("bank", castore.idempotency_key()).write_text(f"{order} {amount:+}")


@castore.step(limit=warehouse)
def pick(item: str) -> str:
    time.sleep(0.2)
    return f"box of {item}"


@castore.handler("items/pack", timeout="1min")
def pack(item: str) -> str:
    if item == "unicorn":
        raise castore.Abort(f"no {item} in stock")
    return pick(item)


@castore.handler("orders/fill")
def fill(order: str, items: list[str]) -> list[str]:
    castore.receive("confirmed", timeout="1 day")
    move_money(order, 10 * len(items))
    castore.emit("charged")
    try:
        boxes = castore.gather([castore.spawn(pack, item) for item in items])
    except (castore.Abort, castore.Cancelled):
        move_money(order, -10 * len(items))
        castore.emit("refunded")
        raise
    castore.emit("packed")
    return boxes


@castore.handler("books/close")
def close_books() -> list[str]:
    return castore.step(read_bank)()


def read_bank() -> list[str]:
    return sorted(path.read_text() for path in Path("bank").iterdir())


def main(folder: Path) -> None:
    def start_daemon() -> subprocess.Popen[bytes]:
        words = ["-C", "work", "daemon", "--app", str(Path(__file__).resolve()), "--workers", "2"]
        return subprocess.Popen(
            [sys.executable, "-m", "castore", *words, "--interval", "1s"], cwd=folder
        )

    (folder / "bank").mkdir()
    store = castore.Store(folder / "work")
    nightly = store.schedule("nightly", close_books, cron="30 2 * * *", zone="Europe/Berlin")
    good = store.stage(
        castore.options(fill, priority=1), "o-1", ["tea", "jam", "ink"], thread="o-1"
    )
    bad = store.stage(fill, "o-2", ["tea", "unicorn"], thread="o-2")
    for thread in (good, bad, good):  # the webhook comes early, and for one order twice
        thread.send("confirmed", id=f"event-{thread.name}")

    daemon = start_daemon()
    try:
        for chunk in good.follow():
            print("o-1:", chunk.value)
            if chunk.value == "charged":
                daemon.kill()
                daemon.wait()
                print("the daemon is killed, and another is started")
                daemon = start_daemon()
        print("o-1 shipped", good.result())
        try:
            bad.result(wait="1min")
        except castore.Abort as error:
            print("o-2 was aborted:", error)
        print("the books:", nightly.trigger().result(wait="1min"))
    finally:
        daemon.terminate()
        daemon.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
