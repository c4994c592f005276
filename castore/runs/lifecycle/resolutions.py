"""A file named `resolution` in a thread's folder force-completes it."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from castore.errors import Conflict, UsageError
from castore.runs.lifecycle import overrides
from castore.runs.replay.gates import UNSET
from castore.storage import layout
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.system import clock, host
from castore.text import choices_hint, command, decode_typed

_FILE_MAX_BYTES = 2**20
_COMMANDS = ("retry", "rerun", "resume", "restart")
_KEYS = ("value", "why", "by")


def take(root: Root, log: Log) -> bool:
    """Record the file's decision and remove it. False if there was nothing to decide."""
    is_file = log.folder.is_file(layout.RESOLUTION)
    found = log.folder.fresh_stat(layout.RESOLUTION) if is_file else None
    if found is None:
        return False
    if not found.st_size and clock.now() - found.st_mtime < 0.1:
        clock.sleep(0.1)  # `echo` makes the file a moment before it writes to it
    try:
        given = read(log)
    except FileNotFoundError:
        return False
    by = str(given.get("by") or host.user(found.st_uid))
    why = str(given.get("why") or "a resolution file")
    taken = False
    with suppress(Conflict):  # it has finished already
        overrides.resolve(root, log, given.get("value", UNSET), None, by, why)
        taken = True
    log.folder.unlink(layout.RESOLUTION)
    log.folder.sync()
    return taken


def read(log: Log) -> dict[str, Any]:
    return parse(log.folder.read(layout.RESOLUTION, _FILE_MAX_BYTES), log.name)


def parse(data: bytes, thread: str) -> dict[str, Any]:
    """The file is the reason, or a JSON object with any of `value`, `why` and `by`."""
    where = f"the resolution file of thread {thread!r}"
    if len(data) >= _FILE_MAX_BYTES:
        raise UsageError(f"{where} is over 1 MiB", hint="use thread.resolve for a large value")
    text = decode_typed(data).strip()
    if text.lower() in _COMMANDS:
        raise UsageError(
            f"{where} says {text!r}, but such a file can only finish a thread for good",
            hint=f"remove it and use `{command('retry', thread)}`, or write why it is finished",
        )
    if not text.startswith("{") and not re.search(r'(?m)^\s*\{\s*"', text):
        return {"why": text}
    try:
        given: dict[str, Any] = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.MsgspecError, RecursionError) as error:
        raise UsageError(
            f"{where} looks like JSON, but: {error}",
            hint="write the JSON object alone, or only the reason",
        ) from None
    for key in given.keys() - set(_KEYS):
        raise UsageError(f"{where} has the unknown key {key!r}", hint=choices_hint(key, _KEYS))
    return given
