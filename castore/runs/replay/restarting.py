"""`castore.restart`: a run that never ends, in rounds that each replay alone."""

from typing import Any, NoReturn

from castore.runs.replay import position
from castore.runs.replay.run import Restarting


def restart(*args: Any, **kwargs: Any) -> NoReturn:
    """Begin this run afresh, under its name, with these arguments. Unread messages carry over."""
    scope = position.handler_scope("restart()")
    scope.enter()
    arguments = scope.run.handler._bind(args, kwargs)
    raise Restarting(arguments.params, arguments.encode())
