"""Mending a damaged thread. The damaged bytes are kept in `quarantine/`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from castore.errors import Damaged
from castore.schema import records as r
from castore.schema import status
from castore.schema.records import Record
from castore.storage import layout
from castore.storage.content import blobs
from castore.storage.content.reading import Reader, Stored
from castore.storage.layout import Place
from castore.storage.log import generations
from castore.storage.log.manifest import Draft, Log
from castore.storage.root import Root
from castore.storage.tree import duplicates, removal
from castore.storage.tree.counter import counter
from castore.system import fs, host
from castore.text import count, storable
from castore.threads import kinds
from castore.upkeep.inspection import Finding, Salvage, is_whole_blob

_COPY_BYTES = 2**22


def repair_thread(root: Root, place: Place) -> Iterator[Finding]:
    """Keep all that is whole in a new generation. The tidy and name locks are held."""
    folder = root.dir.enter(place.path)
    generation = duplicates.current_generation(folder) or 0
    old = Log.attach(folder, layout.manifest(generation), place.impulse, generation)
    with old.file:
        old.file.lock()
        salvage = Salvage(folder, place.impulse, generation)
        salvage.read_lines(locking=False)
        yield from _restore_blobs(root, salvage)
        hurt = salvage.check_values()
        if not salvage.is_damaged and not salvage.seal:
            return
        kept_at = _keep_copy(root, salvage)
        kept = _survivors(salvage, hurt)
        header = salvage.known_header or _new_header(root, salvage, place)

        header = replace(header, repairs=header.repairs + 1)
        pins: dict[str, int] = {}

        def fill(draft: Draft) -> None:
            generations.copy_all(root, salvage, draft, kept)
            draft.append(_repaired(salvage, draft.state, kept_at))
            pins.update(draft.state.pins)
            if draft.state.status == "held" and draft.state.shelf != "agenda":
                draft.append(r.Move("agenda", header.beat))

        generations.supersede(root, salvage, header, fill, lambda s: removal.seal_damaged(old, s))
    ops = [record.op for record in kept if r.is_checkpoint(record)]
    what = f"kept {count(len(ops), 'checkpoint')}" + (f", up to {max(ops)}" if ops else "")
    what += "".join(f"; pin {name!r} is at {op}" for name, op in pins.items())
    what += "".join(f"; pin {name!r} is lost" for name in salvage.state.pins.keys() - pins.keys())
    yield Finding(salvage.name, "repaired", "thread", f"{what}; the old bytes are in {kept_at}")


def _restore_blobs(root: Root, salvage: Salvage) -> Iterator[Finding]:
    """Set bad blobs aside, and link in the pool's copy of any that is then missing."""
    folder, area = salvage.folder, salvage.blobs
    for name in folder.names(area, fresh=True):
        if name.endswith(".zst") and not is_whole_blob(folder, f"{area}/{name}"):
            kept = blobs.set_aside(root, salvage, name)
            yield Finding(salvage.name, "repaired", "blob", f"moved {name} to {kept}")
    reader = Reader(salvage)
    for record in salvage.whole:
        for key, value in record.values.items():
            yield from _relink(root, salvage, [*filter(None, [value.index, value.table])])
            with suppress(Damaged):
                yield from _relink(root, salvage, reader.digests(Stored(record.at, key, value)))


def _relink(root: Root, salvage: Salvage, digests: list[str]) -> Iterator[Finding]:
    for digest in digests:
        path, pooled = blobs.path_in(salvage, digest), f"{layout.POOL}/{layout.blob(digest)}"
        if salvage.folder.is_file(path) or not root.dir.is_file(pooled):
            continue
        if is_whole_blob(root.dir, pooled):
            blobs.make_folder(salvage)
            root.dir.link(pooled, salvage.folder, path)
            salvage.folder.sync(salvage.blobs)
            yield Finding(salvage.name, "repaired", "blob", f"restored {path} from the pool")


def _keep_copy(root: Root, salvage: Salvage) -> str:
    """The manifest is copied, not linked: writers must see the original lose its last name."""
    kept, area = root.new_quarantine(salvage.impulse), salvage.blobs
    root.dir.mkdir(kept)
    root.dir.mkdir(f"{kept}/{area}")
    with root.dir.open(f"{kept}/{layout.manifest(salvage.generation)}", fs.NEW) as copy:
        for at in range(0, salvage.size, _COPY_BYTES):
            copy.write(at, salvage.file.read(at, min(_COPY_BYTES, salvage.size - at)))
        copy.sync()
    for name in salvage.folder.names(area):
        salvage.folder.link(f"{area}/{name}", root.dir, f"{kept}/{area}/{name}")
    for made in (f"{kept}/{area}", kept, layout.QUARANTINE):
        root.dir.sync(made)
    return f"{layout.BONDS}/{kept}"


def _survivors(salvage: Salvage, hurt: set[int]) -> list[Record]:
    """A graph's checkpoints rest on earlier writes, so a graph keeps only what precedes the
    damage. Others keep every whole record, so that no recorded step need run again."""
    records = salvage.whole
    if not kinds.of(salvage.state).records_stand_alone:
        records = records[: next((gap for gap in salvage.gaps if gap), len(records))]
        records = [record for record in records if record.at < min(hurt, default=2**62)]
    saves = {record.op for record in records if r.is_checkpoint(record) and record.at not in hurt}
    return [
        record
        for record in records
        if record.at not in hurt
        and not isinstance(record, r.Header)
        and not (
            isinstance(record, r.Pin) and record.target is not None and record.target not in saves
        )
    ]


def _repaired(salvage: Salvage, state: r.State, kept_at: str) -> r.Repaired:
    """It carries the highest op count, so that the numbers of lost checkpoints are not reused."""
    why = f"repaired after damage; the old bytes are in {kept_at}"
    unread = salvage.gaps.count(len(salvage.whole))  # each damaged last line may have had one
    record = r.Repaired(by=host.operator(), why=why, op=salvage.highest_op + unread)
    if (state.job or salvage.state.path) and status.allows(state, "hold"):
        status.mark(record, state, "hold")
    return record


def _new_header(root: Root, salvage: Salvage, place: Place) -> r.Header:
    """The first record is lost. Its name is taken only if it leads to this folder."""
    first = salvage.file.read(0, 2**20).partition(b"\n")[0].decode(errors="replace")
    name = salvage.impulse
    with suppress(ValueError):
        if match := re.search(r'"name":("(?:[^"\\]|\\.)*")', first):
            name = json.loads(match[1])
    name = (
        name if layout.impulse_of(name[: layout.NAME_MAX_CHARS]) == place.impulse else place.impulse
    )
    found = re.search(r'"id":"([0-9a-f]{16})"', first)  # idempotency keys rest on it
    with counter(root) as numbers:
        seq, beat = numbers.next_seq(), place.beat or numbers.beat
    return r.Header(
        storable(name, len(name)), found[1] if found else host.token(), seq, beat, layout.FORMAT
    )
