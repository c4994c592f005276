"""The shape of every manifest record. `docs/format.md` says what each field means."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Raw, Struct

Status = Literal[
    "open",
    "pending",
    "running",
    "waiting",
    "failed",
    "unresolved",
    "stalled",
    "held",
    "done",
    "resolved",
    "cancelled",
]
STATUSES: tuple[Status, ...] = get_args(Status)
FINISHED = ("done", "resolved", "cancelled")

Count = Annotated[int, Meta(ge=0, le=2**62)]
Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Time = Annotated[float, Meta(ge=-1e10, le=2e11)]
Shelf = Literal["agenda", "stalled", "history"]
NO_JSON = Raw(b"")


class Value(Struct, omit_defaults=True, gc=False):
    """A recipe: a value's own bytes, spliced with ranges of earlier values if it has `sources`."""

    type: str = "json"
    size: Count = 0
    hash: Digest | None = None
    json: Raw = NO_JSON
    raw: bytes | None = None
    zstd: bytes | None = None
    blobs: list[Digest] | None = None
    index: Digest | None = None
    sources: list[tuple[Count, str]] | None = None
    splice: list[tuple[Count, Count, Count]] | None = None
    delta: Count = 0
    same: Count | None = None
    key: str | None = None


class Policy(Struct, omit_defaults=True, frozen=True):
    attempts: int
    delay: float
    backoff: float
    cap: float
    on: tuple[str, ...] = ()


class Origin(Struct, omit_defaults=True):
    thread: str
    id: str
    op: Count
    by: str
    label: str = ""
    edits: list[str] = []
    ancestors: list[str] = []


class Failure(Struct, omit_defaults=True):
    type: str
    message: str
    traceback: str = ""


class State(Struct, omit_defaults=True):
    """What a thread's records add up to. Fields that name a record hold its offset."""

    op: Count = 0
    status: Status = "open"
    time: Time = 0.0
    shape: Literal["", "plain", "run", "graph"] = ""
    shelf: Shelf = "agenda"
    link: Count | None = None
    head: Count = 0
    pins: dict[str, Count] = {}
    checkpoints: Count = 0
    size: Count = 0
    pruned_size: Count = 0
    # Runs.
    path: str = ""
    job: Count = 0
    attempt: Count = 0
    epoch: Count = 0
    failures: Count = 0
    failing_since: Time | None = None
    due: Time | None = None
    cause: Count = 0
    outcome: Count = 0
    notified: bool = False
    asked: dict[str, Count] = {}
    unsettled: dict[str, Count] = {}
    # Graphs: enough to read the head of the root namespace without an index.
    top: str = ""
    writes: dict[str, list[Count]] = {}


class Record(Struct, tag_field="kind", omit_defaults=True, kw_only=True):
    """What any record may hold. The manifest fills in `at`, `prev`, and `op`, `time` and `path`."""

    op: Count = 0
    path: str = ""
    time: Time = 0.0
    status: Status | None = None
    due: Time | None = None
    values: dict[str, Value] = {}
    stored: Count = 0
    spent: dict[Count, float] = {}
    at: Count = 0
    prev: str = ""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Header(Record, tag="thread"):
    name: str
    id: str
    seq: Count
    beat: Count
    format: int
    generation: Count = 0
    repairs: Count = 0
    name_bytes: bytes | None = None
    origin: Origin | None = None

    @property
    def full_name(self) -> str:
        """The name, with any lone surrogates that JSON could not carry."""
        return self.name_bytes.decode(errors="surrogatepass") if self.name_bytes else self.name


class Summary(Record, tag="summary"):
    state: State
    previous: Count = 0


class Seal(Record, tag="seal"):
    next: Annotated[str, Meta(pattern=r"\Adraft\.[0-9a-f]+\Z")] | None = None


class Move(Record, tag="move"):
    to: Shelf
    link: Count | None = None


class Save(Record, tag="save"):
    pin: str | None = None
    ages: dict[str, tuple[Time, float]] = {}


class Pin(Record, tag="pin"):
    name: str
    target: Count | None = None


class Stage(Record, tag="stage"):
    seq: Count
    retry: Policy
    params: list[str] = []
    lane: str | None = None
    after: list[str] = []


class Attempt(Record, tag="attempt"):
    number: Count
    worker: str


class Call(Record, kw_only=True):
    """A record that a replay matches by its slot."""

    slot: str
    name: str
    digest: str = ""


class Intent(Call, tag="intent"):
    once: bool = False


class Step(Call, tag="step"):
    args: str = ""
    work_s: float = 0.0
    tries: Count = 1
    error: Failure | None = None
    fetched: Time | None = None
    by: str = ""
    why: str = ""


class Ask(Call, tag="ask"):
    deadline: Time | None = None
    sleep: bool = False


class Answer(Call, tag="answer"):
    by: str = ""
    timed_out: bool = False


class Fail(Record, tag="fail"):
    error: Failure
    attempt: Count
    worker: str
    step: str = ""
    recorded: bool = False


class Park(Record, tag="park"):
    pass


class Done(Record, tag="done"):
    pass


class Note(Record, kw_only=True):
    """A record of something decided for a thread: by whom, and why."""

    by: str = ""
    why: str = ""


class Stall(Note, tag="stall"):
    pass


class Notified(Note, tag="notified"):
    pass


class Hold(Note, tag="hold"):
    pass


class Unresolved(Note, tag="unresolved"):
    pass


class Retried(Note, tag="retry"):
    forget: list[str] = []


class Break(Note, tag="break"):
    epoch: Count


class Resolve(Note, tag="resolve"):
    pass


class Cancel(Note, tag="cancel"):
    pass


class Forked(Note, tag="fork"):
    pass


class Pruned(Note, tag="pruned"):
    pass


class Repaired(Note, tag="repaired"):
    pass


class Node(Record, tag="checkpoint"):
    """A checkpoint of a graph."""

    id: str
    ns: str = ""
    parent: str | None = None
    under: str | None = None
    rebuilt: list[str] = []
    again: bool = False
    hidden: bool = False


class Writes(Record, tag="writes"):
    """What one task of a graph wrote after checkpoint `id`. Values are keyed `INDEX:CHANNEL`."""

    id: str
    task: str
    ns: str = ""
    task_path: str = ""


AnyRecord = (
    Header
    | Summary
    | Seal
    | Move
    | Save
    | Pin
    | Stage
    | Attempt
    | Intent
    | Step
    | Ask
    | Answer
    | Fail
    | Park
    | Done
    | Stall
    | Notified
    | Hold
    | Unresolved
    | Retried
    | Break
    | Resolve
    | Cancel
    | Forked
    | Pruned
    | Repaired
    | Node
    | Writes
)


_CHECKPOINTS = {Save, Stage, Step, Ask, Answer, Done}


def is_checkpoint(record: Record) -> bool:
    """Whether a record takes the next op count."""
    if type(record) in _CHECKPOINTS:
        return True
    if isinstance(record, Node):
        return not record.again
    return isinstance(record, Resolve) and bool(record.values)
