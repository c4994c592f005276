"""Copying records into another manifest, for forks, retention and repair."""

from collections.abc import Mapping

from msgspec.structs import replace

from castore.schema.records import Node, Record, Seal, Step, Summary
from castore.storage.content.packing import Encoded, Packer, reference
from castore.storage.content.reading import Reader, Stored
from castore.storage.log.manifest import Log
from castore.storage.root import Root


class Copier:
    """Rewrites recipes so that the target needs nothing from the source, sharing as it did."""

    def __init__(self, root: Root, source: Log, target: Log) -> None:
        self._root, self._target = root, target
        self._source = Reader(source, root.values)
        self._copied: dict[tuple[int, str], tuple[int, str]] = {}
        self._latest: dict[tuple[str, str], tuple[int, str]] = {}

    def copy(self, record: Record, edits: Mapping[str, Encoded] | None = None) -> None:
        """Append a copy of `record`, with other values for the keys in `edits`."""
        if isinstance(record, Summary | Seal):
            return
        edits = edits or {}
        family = record.name if isinstance(record, Step) else record.kind
        family += record.ns if isinstance(record, Node) else ""
        origins = {key: self._source.locate(record, key) for key in record.values}
        with Packer(self._root, self._target) as packer:
            values = {}
            for key in {**record.values, **edits}:
                base = self._in_target(self._latest.get((family, key)))
                if key in edits:
                    origins.pop(key, None)
                    values[key] = packer.pack(key, edits[key], base)
                elif known := self._in_target(self._copied.get(origins[key][:2])):
                    values[key] = reference(key, known)
                else:
                    values[key] = packer.copy(key, self._source, origins[key], base)
        copy = self._target.append(replace(record, values=values, stored=packer.stored))
        for key in values:
            self._latest[family, key] = packer.reader.locate(copy, key)[:2]
            if key in origins:
                self._copied[origins[key][:2]] = self._latest[family, key]

    def _in_target(self, where: tuple[int, str] | None) -> Stored | None:
        return Stored(*where, self._target.record_at(where[0]).values[where[1]]) if where else None
