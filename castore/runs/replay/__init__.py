"""What happens inside one attempt at a run.

An attempt runs the handler from the top. The handler is the same in every attempt as long as it
sees the same things in the same order, so replay gives it back all that reached it from outside:

- what each call gave: its result or its error, and its changes to its arguments (`calls`);
- which call is which: by slot, arguments and function (`scopes`, `arguments`, `identities`,
  `twins`);
- the order in which async calls ended and the handler's own timers rang (`turnstile`), and that
  in which threads' calls ended (`rota`).

Two things are left out on purpose, so that a later attempt does them again: a failure that the
handler did not catch (`catching`), and all that follows an interruption (`interruptions`).
"""
