"""Taking a part of replay out, to show that the generated programs need it."""

from castore.runs.replay import calls, changes, failures, rota, run, turnstile


def undo(fix):
    if fix == "errors":
        capture = failures.capture
        failures.capture = lambda error: capture(
            type(error)(*error.args) if error.__cause__ else error
        )
    elif fix == "changes":
        changes.Changes.put_back = lambda *_: None
    elif fix == "equal values":
        calls.digests_of = lambda run, value, where, spec=None: run.known.digests(value, where)
    elif fix == "interruptions":
        run.Run.handling = lambda self, error=None: [error] if error and self.closed else []
    elif fix == "order":
        turnstile.Turnstile._is_still = lambda self: self._ticks > 8
    elif fix == "threads":
        rota.turn_for = lambda _: None
    elif fix == "timers":
        turnstile.timers.names = lambda _: ()
    else:
        raise ValueError(fix)
