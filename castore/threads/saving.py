"""Plain threads: a caller's own saves, with conflict checks, pins and maximum ages."""

from collections.abc import Collection, Mapping

from castore import units
from castore.errors import Conflict, UsageError
from castore.schema.records import Pin, Record, Save, State, Value
from castore.storage import access
from castore.storage.content.packing import Encoded, Packer
from castore.storage.content.reading import Reader
from castore.storage.log.manifest import Log
from castore.storage.root import Root
from castore.system import clock
from castore.text import is_utf8
from castore.threads import checkpoints, claims
from castore.values import encoding

Head = tuple[str, int]  # an incarnation and an op count
NO_HEAD: Head = ("", 0)
Ages = Mapping[str, float | None]


def head_of(log: Log | None) -> Head:
    if log is None or log.state.shape != "plain" or not log.state.head:
        return NO_HEAD
    return log.header.id, log.record_at(log.state.head).op


def encode_state(state: object, what: str = "state") -> dict[str, Encoded]:
    if not isinstance(state, Mapping):
        raise UsageError(
            f"a {what} is a dict, not a {type(state).__name__}", hint='wrap it: {"value": ...}'
        )
    for key in state:
        if type(key) is not str or not is_utf8(key):
            raise UsageError(
                f"the top-level keys of a {what} are text, and {key!r:.60} is not",
                hint="put that dict under a text key",
            )
    return {key: encoding.encode(value, f"{what}[{key!r}]") for key, value in state.items()}


def check_pin(pin: object) -> None:
    if not isinstance(pin, str) or not is_utf8(pin) or not pin or checkpoints.is_number(pin):
        raise UsageError(
            f"{pin!r:.60} can't be a pin", hint='use text that is not a number, such as "best"'
        )


def read_ages(max_age: Mapping[str, units.Duration | None], keys: Collection[str]) -> Ages:
    if not isinstance(max_age, Mapping) or any(key not in keys for key in max_age):
        raise UsageError(
            f"max_age is {max_age!r:.100}, which does not fit the state",
            hint='map keys of the state to durations: max_age={"quote": "1h"}',
        )
    return {
        key: None if age is None else units.seconds(age, f"max_age[{key!r}]")
        for key, age in max_age.items()
    }


def save(
    root: Root,
    log: Log,
    encoded: Mapping[str, Encoded],
    *,
    expected: Head | None,
    pin: str | None,
    ages: Ages,
    renewed: Collection[str],
) -> Save:
    """Commit a state. With `expected`, only if the head is still that one."""

    def check() -> None:
        if log.state.shape not in ("", "plain"):
            raise UsageError(
                f"thread {log.name!r} belongs to a {log.state.shape}, so it takes no saves",
                hint="save to another thread, or fork this one with edits",
            )
        claims.check_held(root, log)
        if expected is not None and expected != head_of(log):
            raise moved_head(log.name)

    check()
    before = log.get(log.state.head, Save) if log.state.head else None
    with Packer(root, log) as packer:
        values = packer.pack_all(encoded, before)
    record = Save(pin, values=values, stored=packer.stored)
    record.ages = _carry_ages(packer.reader, before, values, ages, renewed)

    def decide(state: State) -> Save:
        check()
        record.status = None if state.status == "open" else "open"
        return record

    access.commit(root, log, decide)
    return record


def moved_head(name: str) -> Conflict:
    return Conflict(
        f"thread {name!r} was saved to or deleted since this handle last read it",
        hint="load() it again and redo the change, or hold thread.claim() while you work",
    )


def _carry_ages(
    reader: Reader,
    before: Save | None,
    values: Mapping[str, Value],
    given: Ages,
    renewed: Collection[str],
) -> dict[str, tuple[float, float]]:
    """Saving a value again does not make it younger: only a change or a refresh does."""
    old = before.ages if before else {}
    ages = {}
    for key, limit_s in ({key: age[1] for key, age in old.items()} | dict(given)).items():
        if key in values and limit_s is not None:
            kept = key in old and key not in renewed and _same(reader, before, key, values[key])
            ages[key] = (old[key][0] if kept else clock.now(), limit_s)
    return ages


def _same(reader: Reader, before: Save | None, key: str, value: Value) -> bool:
    assert before is not None
    stored = reader.locate(before, key)
    return value.same == stored.at or value == stored.value


def stale_keys(record: Record, keys: Collection[str]) -> list[str]:
    ages = record.ages if isinstance(record, Save) else {}
    now = clock.now()
    return [key for key, (since, limit_s) in ages.items() if key in keys and now - since > limit_s]


def set_pin(root: Root, log: Log, name: str, target: int | None) -> None:
    access.commit(root, log, lambda _: Pin(name, target))
