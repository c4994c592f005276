"""The frames and series of polars, in Arrow's IPC stream format, which polars writes by itself."""

import io
import sys
from typing import Any

import msgspec
from blake3 import blake3

from castore.values import classes
from castore.values.refusals import Refused

TAG = "polars"
MUTABLE = frozenset({"DataFrame", "Series"})


def class_of(value: Any) -> str | None:
    pl = sys.modules["polars"]
    return type(value).__name__ if type(value) in (pl.DataFrame, pl.Series, pl.LazyFrame) else None


def take_apart(value: Any, name: str, logical: bool) -> Any:
    if name == "LazyFrame":
        raise Refused("a LazyFrame, which is a plan and no data", "store `frame.collect()`")
    frame = value if name == "DataFrame" else value.to_frame()
    for column, dtype in frame.schema.items():
        if dtype == sys.modules["polars"].Object:
            what = f"a {name} whose column {column!r} holds Python objects"
            raise Refused(what, "convert that column to a dtype of polars, or drop it")
    state = {"rows": frame.height, "columns": [f"{k}: {v}" for k, v in frame.schema.items()]}
    if logical:
        return state | {"blake3": [_digest(column) for column in frame.get_columns()]}
    if build("DataFrame", {"ipc": _stream(frame.clear())}).schema != frame.schema:
        raise Refused(f"a {name} with a dtype that Arrow can't hold", "cast it to a plain dtype")
    return state | {"ipc": _stream(frame)}


def _stream(frame: Any) -> bytes:
    frame.write_ipc_stream(sink := io.BytesIO())
    return sink.getvalue()


def _digest(column: Any) -> str:
    """Of its items, since the bytes of a stream depend on how polars came by them."""
    # Physical values keep nanoseconds, but a category's is a number that differs by process.
    items = (column if "Categorical" in str(column.dtype) else column.to_physical()).to_list()
    try:
        return blake3(msgspec.msgpack.encode(items)).hexdigest()
    except OverflowError:  # a 128-bit number
        return blake3(repr(items).encode()).hexdigest()


def build(name: str, state: Any) -> Any:
    frame = classes.library("polars", "a table").read_ipc_stream(io.BytesIO(state["ipc"]))
    return frame if name == "DataFrame" else frame.to_series()


def overwrite(value: Any, wanted: Any) -> None:
    value.__init__(*[wanted] if class_of(value) == "DataFrame" else [wanted.name, wanted])
