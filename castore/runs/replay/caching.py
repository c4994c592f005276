"""`step(cache=True)`: results that any run may reuse. Each is a thread that castore keeps."""

import inspect
import textwrap
import warnings
from typing import Any

from blake3 import blake3

from castore.errors import Damaged, Error, UsageError
from castore.runs.replay import identities
from castore.schema import records as r
from castore.storage import access, layout
from castore.storage.content.packing import Encoded
from castore.storage.content.reading import Reader
from castore.storage.log.commit import Unborn, commit
from castore.storage.log.manifest import Log
from castore.storage.root import Root

PREFIX = f"{layout.OWN}cache/"


def version_of(function: Any, name: str, given: object) -> str:
    if given is not None:
        if type(given) not in (str, int):
            raise UsageError(f"version is {given!r:.60}", hint='pass text or a number: version="2"')
        return f"given {given}"
    inner = inspect.unwrap(function)
    is_method = inspect.isfunction(inner) and inner.__code__.co_varnames[:1] in (
        ("self",),
        ("cls",),
    )
    hint = 'pass version="1", and change it whenever the step would give something else'
    if not inspect.isfunction(inner) or is_method or inner.__closure__:
        what = "a method, a closure or an object, so its source does not say all that it does"
        raise UsageError(f"can't cache {name!r}: it is {what}", hint=hint)
    try:
        source = textwrap.dedent(inspect.getsource(inner))
    except OSError:
        raise UsageError(f"can't cache {name!r}: its source is not at hand", hint=hint) from None
    # The code too: the file may have been edited since it was imported.
    return blake3(f"{source}\n{identities.of(inner).rpartition('#')[2]}".encode()).hexdigest(16)


def name_for(step: str, version: str, arguments: bytes) -> str:
    return PREFIX + blake3(ascii((step, version)).encode() + arguments).hexdigest(24)


def look_up(root: Root, name: str) -> dict[str, Encoded] | None:
    def read(log: Log) -> dict[str, Encoded] | None:
        if not log.state.head:
            return None
        reader, record = Reader(log, root.values), log.record_at(log.state.head)
        located = {key: reader.locate(record, key) for key in record.values}
        return {key: Encoded(each.value.type, reader.read(each)) for key, each in located.items()}

    try:
        return access.visit(root, layout.impulse_of(name), read)
    except Damaged:
        return None  # the step can make it again


def keep(root: Root, name: str, encoded: dict[str, Encoded]) -> None:
    def write(log: Log | None) -> None:
        if log is None:
            commit(
                root, Unborn(root, name), lambda _: r.Save(), lambda p: p.pack_all(encoded, None)
            )

    try:
        access.using(root, name, write)
    except Error as error:  # the run has its own record
        warnings.warn(f"a step's result was not cached: {error}", RuntimeWarning, stacklevel=2)
