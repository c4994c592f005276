"""`castore.patched`: changing a handler while runs of its old form are in flight."""

from castore.errors import UsageError
from castore.runs.replay import position, scopes
from castore.runs.replay.run import Parked
from castore.schema import records as r
from castore.text import is_utf8


def patched(name: str) -> bool:
    """False for a run that passed this point before the change called `name`; else true.

    The answer is recorded, so a run keeps it in every attempt and each time round a loop.
    """
    if not isinstance(name, str) or not name or not is_utf8(name):
        raise UsageError(f"a patch's name is text, not {name!r:.60}", hint='patched("add-sms")')
    here = position.current.get()
    if here is None:
        return True
    scope, run = here.scope, here.scope.run
    slot = f"{scope.prefix}patched[{scopes.escaped(name)}]"
    if here.step is not None:  # a step runs once, with the code that it finds
        return slot not in run.patches or not run.patches[slot].old
    caller = scope.enter()
    with run.mutex:
        run.used.add(slot)
        known = run.patches.get(slot)
        record = known or r.Patch(scope.has_records_ahead(), slot=slot, name=name)
        run.patches[slot] = record
    if record.old:
        run.old_branches.add(name)
    if not known and run.lease:
        scope.go_on(caller)
        try:
            run.go_live()
        except Parked:
            raise scope.park(caller) from None
        run.stamp(record)
        run.commit(record)
    return not record.old
