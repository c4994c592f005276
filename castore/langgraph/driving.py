"""A graph as a handler, so that runs and beats drive it under a claim."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.config import get_config
from langgraph.pregel import Pregel
from langgraph.types import Command

from castore.errors import UsageError
from castore.graphs import lookup
from castore.langgraph import pauses, serializing
from castore.langgraph.pauses import Graph
from castore.langgraph.saver import CastoreSaver
from castore.runs.handlers import Arguments, Handler
from castore.runs.policy import Retry
from castore.runs.replay import gates, position
from castore.runs.replay.scopes import Scope
from castore.schema import records as r
from castore.storage import access
from castore.storage.root import Root
from castore.store import Store
from castore.system.offloading import offload
from castore.values.encoding import Foreign

_ENDED_AT = "graph_checkpoint"


def handler(
    path: str,
    graph: Graph,
    *,
    retry: Retry | None = None,
    ready: Callable[..., object] | None = None,
    config: RunnableConfig | None = None,
    context: Any = None,
    asynchronous: bool | None = None,
) -> Handler[..., Any]:
    """Make a compiled graph the handler for `path`. Its one argument is the graph's input.

    The same input, or None, resumes the turn, and other input starts the next; to send the same
    input twice, pass a new `turn=` label with it. `config` and `context` go to every invocation.
    `asynchronous` forces `ainvoke`, which by default is used if a node is async.
    """
    if not isinstance(graph, Pregel):
        raise UsageError(f"{graph!r:.60} is not a compiled graph", hint="pass builder.compile()")
    return _GraphHandler(path, graph, retry, ready, config or {}, context, asynchronous)


def _has_async_node(graph: Graph) -> bool:
    def only_async(node: Any) -> bool:
        bound = node.bound
        own = getattr(bound, "func", True) is None
        return own or any(_has_async_node(sub) for sub in node.subgraphs if isinstance(sub, Pregel))

    return any(map(only_async, graph.nodes.values()))


class _GraphHandler(Handler[..., Any]):
    _takes_turns = True

    def __init__(
        self,
        path: str,
        graph: Graph,
        retry: Retry | None,
        ready: Callable[..., object] | None,
        config: RunnableConfig,
        context: Any,
        asynchronous: bool | None,
    ) -> None:
        def call(input: Any = None, *, turn: Any = None) -> Any:
            raise UsageError(f"{path!r} needs a thread", hint="use store.run or store.stage")

        def is_ready(*args: Any, **kwargs: Any) -> object:
            return ready(self._input(Arguments.of(args, kwargs, []))) if ready else True

        super().__init__(path, call, retry, is_ready if ready else None)
        self._graph, self._config, self._context = graph, config, context
        self._is_async = _has_async_node(graph) if asynchronous is None else asynchronous
        saver = graph.checkpointer
        self._serde: SerializerProtocol = (
            saver.serde if isinstance(saver, BaseCheckpointSaver) else BaseCheckpointSaver.serde
        )

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError(
            f"the graph of {self.path!r} can't be sent to another process",
            hint="give the beat the name of the module that defines it",
        )

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        bound = super()._bind(args, kwargs)
        if (value := bound.values.get("input")) is not None and not isinstance(value, Foreign):
            plain = serializing.dump(self._serde, value, "the graph's input")
            bound.values["input"] = Foreign(
                plain.type.removeprefix("serde:"), b"".join(plain.segments())
            )
        return bound

    def _input(self, arguments: Arguments) -> Any:
        value = arguments.args[0] if arguments.args else arguments.values.get("input")
        return self._serde.loads_typed(value) if isinstance(value, Foreign) else value

    def _same(self, given: Arguments, recorded: Arguments) -> bool:
        if given.values.get("turn") != recorded.values.get("turn") and "turn" in given.values:
            return False
        ours, theirs = self._input(given), self._input(recorded)
        plain = BaseCheckpointSaver.serde.dumps_typed
        try:
            return ours is None or bool(ours == theirs)
        except ValueError:  # arrays do not compare to one truth value
            return plain(ours) == plain(theirs)

    def _bound(self, root: Root, thread: str) -> tuple[Graph, RunnableConfig]:
        """The graph on the store that is running it, which for a drill is not its own."""
        graph, saver = self._graph, self._graph.checkpointer
        if not (isinstance(saver, CastoreSaver) and saver._root is root):
            graph = copy.copy(graph)
            keep_last = saver._keep_last if isinstance(saver, CastoreSaver) else None
            graph.checkpointer = CastoreSaver(
                Store._on(root), serde=self._serde, keep_last=keep_last
            )
        settings = {**self._config.get("configurable", {}), "thread_id": thread}
        return graph, {**self._config, "configurable": settings}

    def _invoke(self, scope: Scope, arguments: Arguments) -> Any:
        graph, config = self._bound(scope.run.root, scope.run.name)
        turn = _Turn(scope, graph, config, self._serde)
        inputs = turn.inputs(self._input(arguments))
        options: dict[str, Any] = {"durability": "sync", "context": self._context}
        if self._is_async:
            return self._ainvoke(turn, inputs, options)
        for each in inputs:
            with turn.inside():
                graph.invoke(each, config, **options)
        return turn.ended_at()

    async def _ainvoke(self, turn: "_Turn", inputs: Iterator[Any], options: dict[str, Any]) -> Any:
        while (each := await offload(next, inputs, gates.UNSET)) is not gates.UNSET:
            with turn.inside():
                await turn.graph.ainvoke(each, turn.config, **options)
        return await offload(turn.ended_at)

    def _result(self, root: Root, thread: str, recorded: Any) -> Any:
        """The state is in the graph's checkpoint already, so the run records only which one."""
        if not isinstance(recorded, dict) or _ENDED_AT not in recorded:
            return recorded
        graph, config = self._bound(root, thread)
        at: Any = {
            **config,
            "configurable": config["configurable"] | {"checkpoint_id": recorded[_ENDED_AT]},
        }
        state = graph.get_state(at)
        values = (state if state.created_at else graph.get_state(config)).values
        if isinstance(graph.output_channels, str) or not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if key in graph.output_channels}


def _current_task() -> str:
    """A node's name and task id, which LangGraph keeps across retries and resumes."""
    return str(get_config()["configurable"]["checkpoint_ns"])


class _Turn:
    """Decides what to invoke the graph with, until it ends or has to wait."""

    def __init__(
        self, scope: Scope, graph: Graph, config: RunnableConfig, serde: SerializerProtocol
    ) -> None:
        self.graph, self.config = graph, config
        self._scope, self._run, self._serde = scope, scope.run, serde

    def _read(self, work: Callable[[Any], Any]) -> Any:
        return access.existing(self._run.root, self._run.name, work)

    def inside(self) -> Any:
        """The graph keeps its own record, so a castore step in a node is a plain call."""
        return position.at(self._scope, f"turn {self._run.job.seq}", _current_task)

    def ended_at(self) -> dict[str, str | None]:
        self._run.used.update(self._run.recorded)
        head = self._read(lambda log: lookup.node(log, "", None))
        return {_ENDED_AT: head.id if head else None}

    def inputs(self, first: Any) -> Iterator[Any]:
        run = self._run
        run.used.update(run.recorded)
        returned = False  # whether the graph has come back by itself in this attempt
        is_command = isinstance(first, Command)
        if first is not None and not self._read(lambda log: pauses.has_begun(log, is_command)):
            run.go_live()
            yield first
            returned = True
        elif missing := self._read(lambda log: pauses.missing_node(log, self.graph)):
            raise run.doom(pauses.diverged(run.name, missing))
        while True:
            run.waiting.clear()
            interrupts = self._read(lambda log: pauses.open_interrupts(run.root, log, self._serde))
            answers = {id: self._answer("interrupt", id, value) for id, value in interrupts.items()}
            answers = {id: answer for id, answer in answers.items() if answer is not gates.UNSET}
            stops = self._breakpoints(stopped=returned and not interrupts)
            verdicts = [self._answer("continue", id, about) for id, about in stops.items()]
            if any(verdict is gates.UNSET for verdict in verdicts):
                raise self._scope.park(self._scope.owner)
            if not all(verdicts) or (returned and not interrupts and not stops):
                return
            if returned and interrupts and not answers:
                raise self._scope.park(self._scope.owner)
            run.waiting.clear()
            run.go_live()
            yield Command(resume=answers) if answers else None
            returned = True

    def _answer(self, name: str, id: str, payload: Any) -> Any:
        slot = f"{name}[{id}]"
        question = {"question": serializing.dump(self._serde, payload, "the interrupt's value")}
        if not gates.settled(self._run, r.Ask(slot=slot, name=name), question, {}):
            return gates.UNSET
        return self._run.load(lambda: self._run.answers[slot], "result")

    def _breakpoints(self, stopped: bool) -> dict[str, Any]:
        """Looked for before every resume, since a run can die before it has asked at one."""
        if not stopped and not pauses.has_breakpoints(self.graph):
            return {}
        state = self.graph.get_state(self.config, subgraphs=True)
        found = pauses.breakpoints(self.graph, self.graph, state)
        unasked = any(f"continue[{id}]" not in self._run.answers for id in found)
        if stopped and state.next and not unasked:  # in a graph that a node calls by itself
            found[self._read(pauses.last_checkpoint_id)] = {"next": list(state.next)}
        return found
