"""Where a graph's thread stands, read from its records."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from castore.errors import Diverged
from castore.langgraph import serializing
from castore.storage.manifest import Log
from castore.storage.reading import Reader
from castore.storage.records import Node, Writes
from castore.storage.root import Root
from castore.threads import graphs

NULL_TASK = "00000000-0000-0000-0000-000000000000"
_TRIGGER = "branch:to:"


def has_begun(log: Log) -> bool:
    """Whether the graph has taken in this turn's input."""
    since = log.records(log.state.job)
    return any(
        isinstance(r, Node) or (isinstance(r, Writes) and r.task != NULL_TASK) for r in since
    )


def last_checkpoint_id(log: Log) -> str:
    return next(record.id for record in log.backwards() if isinstance(record, Node))


def open_interrupts(root: Root, log: Log, serde: SerializerProtocol) -> dict[str, Any]:
    """Each interrupt's id and value, unless some task that raised it has got past it.

    After a crash a subgraph can be past an interrupt that its parent still shows. Sending that
    answer again would hand it to the node's next question.
    """
    reader = Reader(log, root.values)

    def raised(write: graphs.Write) -> Iterator[Any]:
        if write.slot == graphs.QUESTION_SLOT:
            found = serializing.load(serde, reader, reader.locate(write.record, write.key))
            yield from found if isinstance(found, list | tuple) else [found]

    shown = {each.id: each.value for write in graphs.head_signals(log) for each in raised(write)}
    recent = takewhile(lambda record: record.at > log.state.head, log.backwards()) if shown else ()
    tasks: dict[tuple[str, str, str], list[Writes]] = {}
    for record in reversed(list(recent)):
        if isinstance(record, Writes):
            tasks.setdefault((record.ns, record.id, record.task), []).append(record)
    for records in tasks.values():
        ever = {each.id for r in records for write in graphs.writes_in(r) for each in raised(write)}
        still = {each.id for write in graphs.signals(records) for each in raised(write)}
        shown = {id: value for id, value in shown.items() if id not in ever - still}
    return shown


def at_breakpoint(graph: Pregel[Any, Any, Any, Any], state: StateSnapshot) -> bool:
    """Whether a run that died here had stopped for `interrupt_before` or `interrupt_after`."""

    def hits(nodes: Any, names: tuple[str, ...]) -> bool:
        return any(name != "__start__" and (nodes == "*" or name in nodes) for name in names)

    if hits(graph.interrupt_before_nodes, state.next):
        return True
    if graph.interrupt_after_nodes and state.parent_config:
        before = graph.get_state(state.parent_config)
        return hits(graph.interrupt_after_nodes, tuple(task.name for task in before.tasks))
    return False


def missing_node(log: Log, graph: Pregel[Any, Any, Any, Any]) -> str | None:
    """A node that is next and that the graph lacks. LangGraph would end there in silence."""
    head = graphs.node(log, "", None)
    for channel in graphs.channels(head) if head else ():
        if channel.startswith(_TRIGGER) and channel not in graph.channels:
            return channel.removeprefix(_TRIGGER)
    return None


def diverged(thread: str, node: str) -> Diverged:
    return Diverged(
        f"thread {thread!r} goes on at the node {node!r}, which the graph no longer has",
        hint="run the graph that has it, or move the thread on with graph.update_state",
    )
