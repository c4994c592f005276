"""Arrow's values, each as a table in Arrow's IPC stream format."""

import io
import sys
from collections.abc import Iterator
from typing import Any

from blake3 import blake3

from castore.errors import Unregistered
from castore.values import classes

TAG = "arrow"
MUTABLE: frozenset[str] = frozenset()

_CLASSES = (
    "Table",
    "RecordBatch",
    "ChunkedArray",
    "Array",
    "Scalar",
    "Schema",
    "Field",
    "DataType",
)
_OLDEST = (14, 0, 1)  # earlier ones unpickle what a stream tells them to


def library() -> Any:
    pa = classes.library("pyarrow", "a table")
    if tuple(int(part) for part in pa.__version__.split(".")[:3] if part.isdigit()) < _OLDEST:
        raise Unregistered(
            f"pyarrow {pa.__version__} is not safe to load tables with", hint="upgrade pyarrow"
        )
    return pa


def class_of(value: Any) -> str | None:
    pa = sys.modules["pyarrow"]
    return next((name for name in _CLASSES if isinstance(value, getattr(pa, name))), None)


def take_apart(value: Any, name: str, logical: bool) -> Any:
    pa, table = library(), _as_table(value, name)
    state = {"rows": table.num_rows, "columns": [f"{f.name}: {f.type}" for f in table.schema]}
    if logical:
        whole = blake3()
        for column in table.columns:
            for part in _contents(pa, column):
                whole.update(len(part).to_bytes(8)).update(part)
        fields = [[field.nullable, field.metadata or None] for field in table.schema]
        return state | {
            "fields": fields,
            "about": table.schema.metadata or None,
            "blake3": whole.hexdigest(),
        }
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write(value if name == "RecordBatch" else table)
    return state | {"ipc": sink.getvalue()}


def _as_table(value: Any, name: str) -> Any:
    pa = library()
    match name:
        case "Table":
            return value
        case "RecordBatch":
            return pa.Table.from_batches([value])
        case "ChunkedArray" | "Array":
            return pa.table([value], [""])
        case "Scalar":
            return pa.table([pa.repeat(value, 1)], [""])
    fields = [pa.field("", value) if name == "DataType" else value]
    return pa.Table.from_batches([], value if name == "Schema" else pa.schema(fields))


def _contents(pa: Any, column: Any) -> Iterator[memoryview]:
    """Bytes that depend on a column's items alone: not on chunks, slices or what nulls cover."""
    kind, types = column.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        storage = pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type)
        yield from _contents(pa, storage)
        return
    if types.is_dictionary(kind):
        yield from _contents(pa, column.cast(kind.value_type))
        if kind.ordered and column.num_chunks:
            yield from _contents(pa, pa.chunked_array([column.chunk(0).dictionary]))
        return
    if str(kind) in ("string", "binary", "large_string", "string_view", "binary_view"):
        column = column.cast(pa.large_binary())
    if types.is_union(kind) or types.is_run_end_encoded(kind) or types.is_null(kind):
        yield memoryview(repr(column.to_pylist()).encode())
        return
    if column.null_count:
        yield from _contents(pa, column.is_null())
        column = column.drop_null()
    if len(column):
        yield from _items(
            pa, column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)
        )


def _items(pa: Any, array: Any) -> Iterator[memoryview]:
    """As `_contents`, for one array that has no nulls."""
    kind, types, inner = array.type, pa.types, []
    if types.is_boolean(kind):
        inner = [array.cast(pa.uint8())]
    elif types.is_struct(kind):
        inner = array.flatten()
    elif types.is_map(kind):
        inner = [array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))]
    elif kind.num_fields:  # a list of some kind
        inner = [array.value_lengths(), array.flatten()]
    elif types.is_large_binary(kind):
        inner = [classes.library("pyarrow.compute", "a table").binary_length(array)]
        offsets = memoryview(array.buffers()[1]).cast("B")[: 8 * (array.offset + len(array) + 1)]
        start, stop = offsets.cast("q")[array.offset], offsets.cast("q")[-1]
        yield memoryview(array.buffers()[2] or b"").cast("B")[start:stop]
    else:
        width = kind.bit_width // 8
        yield memoryview(array.buffers()[1].slice(array.offset * width, len(array) * width)).cast(
            "B"
        )
    for each in inner:
        yield from _contents(pa, pa.chunked_array([each]))


def build(name: str, state: Any) -> Any:
    pa = library()
    reader = pa.ipc.open_stream(state["ipc"])
    table = pa.Table.from_batches(batches := list(reader), reader.schema)
    table.validate(full=True)
    for field, stored in zip(table.schema, state["columns"], strict=True):
        if stored.count("extension<") > f"{field.name}: {field.type}".count("extension<"):
            raise Unregistered(
                f"the stored table has a column of a type that Arrow does not know here, {stored}",
                hint="call pyarrow.register_extension_type before loading it",
            )
    match name:
        case "Table":
            return table
        case "RecordBatch":
            return batches[0]
        case "ChunkedArray":
            return table.column(0)
        case "Array":
            return batches[0].column(0) if batches else table.column(0).combine_chunks()
        case "Scalar":
            return table.column(0)[0]
        case "Schema":
            return table.schema
    return {"Field": table.field(0), "DataType": table.field(0).type}[name]


def overwrite(value: Any, wanted: Any) -> None:
    raise TypeError("Arrow's values are immutable")
