"""What the first screen shows, gathered in one pass over the threads in flight."""

import hashlib
import heapq
from dataclasses import dataclass
from typing import NamedTuple

from castore.errors import Error
from castore.heartbeat.agenda import Agenda
from castore.storage import access, layout
from castore.storage.root import Root
from castore.system import clock
from castore.ui.snapshots import Snapshot
from castore.views import diagnosis, health, triage
from castore.views.diagnosis import ThreadInfo
from castore.views.health import Health
from castore.views.triage import Group

_OLDEST = 5


class Aged(NamedTuple):
    about: ThreadInfo
    since: float


@dataclass(frozen=True)
class Attention:
    """`groups` are by a key for their address. `oldest` is by status, longest in it first."""

    health: Health
    groups: dict[str, Group]
    oldest: dict[str, list[Aged]]

    def of_kind(self, *kinds: triage.Kind) -> list[tuple[str, Group]]:
        return [(key, group) for key, group in self.groups.items() if group.kind in kinds]

    def count(self, *kinds: triage.Kind) -> int:
        return sum(len(group.members) for _, group in self.of_kind(*kinds))


def watch(root: Root) -> Snapshot[Attention]:
    def find_lost() -> dict[str, Error]:
        with root.explained():
            return health.find_lost(root)

    def gather() -> Attention:
        now = health.health(root, agenda, lost=lost.get(), known=known)
        groups = {_key(group): group for group in triage.groups(now.stuck)}
        oldest = {status: _oldest(root, agenda, status) for status in ("pending", "running")}
        return Attention(now, groups, oldest)

    agenda, lost, known = Agenda(root), Snapshot(find_lost, rest=40), health.Known()
    return Snapshot(gather, rest=3)


def _key(group: Group) -> str:
    alone = group.members[0].thread if len(group.members) == 1 else ""
    verbs = [each.verb for each in group.members[0].commands]
    facts = ascii([group.kind, group.status, group.path, group.step, group.cause, verbs, alone])
    return hashlib.sha256(facts.encode()).hexdigest()[:12]


def _oldest(root: Root, agenda: Agenda, status: str) -> list[Aged]:
    now, found = clock.now(), []
    entries = (each for each in agenda.entries.values() if each.state.status == status)
    due = (each for each in entries if health.since(each) <= now and not layout.is_own(each.name))
    for entry in heapq.nsmallest(_OLDEST, due, key=health.since):
        about = access.visit(root, entry.impulse, lambda log: diagnosis.info(root, log))
        if about and about.status == status:
            found.append(Aged(about, health.since(entry)))
    return found
