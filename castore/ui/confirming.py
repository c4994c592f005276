"""An action takes two requests: one shows the threads it would touch, the next acts on those."""

from collections import Counter
from functools import partial
from typing import NamedTuple
from urllib.parse import parse_qsl

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from castore.errors import Error, NotFound, UsageError
from castore.schema import records as r
from castore.storage import access, layout
from castore.storage.log.manifest import Log
from castore.system import host
from castore.threads import claims
from castore.ui.actions import ACTIONS, Action, Order, Target, require_unchanged
from castore.ui.console import Console
from castore.ui.templating import Address
from castore.views.questions import Question, open_questions
from castore.views.triage import Stuck

_TARGETS_MAX = 2000
_FORM_MAX_BYTES = 4 * 2**20


class Candidate(NamedTuple):
    name: str
    target: Target
    question: Question | None
    obstacle: str  # why the action can't apply to it


def _action(request: Request) -> tuple[str, Action]:
    if (verb := request.path_params["verb"]) not in ACTIONS:
        raise HTTPException(404)
    return verb, ACTIONS[verb]


def ask(console: Console, request: Request) -> Response:
    (verb, action), here = _action(request), Address(request)
    chosen, found = _chosen(console, here), []
    for impulse in filter(layout.is_impulse, list(chosen)[:_TARGETS_MAX]):
        look = partial(_candidate, console, verb, here.get("name"), chosen[impulse])
        try:
            candidate = access.visit(console.root, impulse, look)
        except Error:
            candidate = Candidate(impulse, Target(impulse, "", "damaged"), None, "damaged")
        found += [candidate] if candidate and not layout.is_own(candidate.name) else []
    fitting = [each for each in found if not each.obstacle]
    return console.page(
        request,
        "confirm",
        verb=verb,
        action=action,
        chosen=fitting,
        passed_over=Counter(each.obstacle for each in found if each.obstacle),
        more=len(chosen) > _TARGETS_MAX,
        targets=msgspec.json.encode([each.target for each in fitting]).decode(),
        by=host.operator(),
        id=host.token(),
    )


def _chosen(console: Console, here: Address) -> dict[str, Stuck | None]:
    """By impulse. A group's members come with what they were stuck at."""
    if key := here.get("group"):
        now = console.attention.get()
        if not now or key not in now.groups:
            raise NotFound("that group has cleared or changed", hint="choose it again")
        return {layout.impulse_of(each.thread): each for each in now.groups[key].members}
    if here.get("all"):
        return dict.fromkeys(console.finder.impulses(here, _TARGETS_MAX + 1))
    if not (named := here.query.get("thread")):
        raise UsageError("no thread is chosen", hint="tick some in the list first")
    return dict.fromkeys(named)


def _candidate(console: Console, verb: str, gate: str, stuck: Stuck | None, log: Log) -> Candidate:
    status, question, slot, obstacle = claims.status_of(log), None, "", ""
    if stuck and stuck.status != status:
        obstacle = "that moved on"
    elif verb != "fork" and status in r.FINISHED:
        obstacle = "finished"
    elif verb in ("answer", "send", "retry") and not log.state.job:
        obstacle = "with no handler"
    elif verb == "answer":
        asked = open_questions(console.root, log, as_json=True)
        gate = stuck.step if stuck else gate
        fitting = [each for each in asked if gate in ("", each.id, each.name)]
        question, slot = (fitting[0], fitting[0].id) if len(fitting) == 1 else (None, "")
        obstacle = "" if question else "with several questions" if fitting else "with no question"
    elif verb == "retry" and stuck and stuck.commands[:1] and stuck.commands[0].verb == verb:
        slot = str(stuck.commands[0].options.get("step", ""))
    target = Target(log.impulse, log.header.id, status, slot)
    return Candidate(log.name, target, question, obstacle)


async def submit(console: Console, request: Request) -> Response:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > _FORM_MAX_BYTES:
            raise UsageError("the form is over 4 MiB", hint="give so large a value from Python")
    typed = parse_qsl(body.decode(errors="replace"))
    fields = {name: value.replace("\r\n", "\n") for name, value in typed}
    return await run_in_threadpool(_carry_out, console, request, fields)


def _carry_out(console: Console, request: Request, fields: dict[str, str]) -> Response:
    verb, action = _action(request)
    try:
        targets = msgspec.json.decode(fields.get("targets", ""), type=list[Target])
    except msgspec.MsgspecError:
        raise UsageError("nothing was confirmed", hint="start again from the thread") from None
    by, why = fields.get("by", "").strip(), fields.get("why", "").strip()
    if not by or (action.final and not why):
        raise UsageError(
            f"say {'why' if by else 'who you are'}", hint="it goes in the thread's log"
        )
    act = action.prepare(
        Order(fields, by, why, fields.get("id") or host.token(), len(targets) == 1)
    )

    def apply(target: Target, log: Log) -> str:
        require_unchanged(log, target, verb)
        act(console.root, log, target)
        return log.name

    done, refused = [], []
    for target in targets[:_TARGETS_MAX]:
        try:
            done.append(console.with_thread(target.impulse, partial(apply, target)))
        except Error as error:
            refused.append(error)
    console.changed()
    fork = fields["name"] if verb == "fork" and len(targets) == len(done) == 1 else None
    code = 409 if refused else 200
    return console.page(request, "done", code, action=action, done=done, refused=refused, fork=fork)
