"""Steps: calls whose results are recorded, so that a resume does not make them again."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from castore.errors import UsageError
from castore.runs import policy
from castore.runs.policy import Errors, Retry
from castore.runs.replay import scopes
from castore.runs.replay.calls import Call, Spec
from castore.runs.replay.execution import run_async, run_sync
from castore.runs.replay.run import step_names
from castore.text import choices_hint, storable

F = TypeVar("F", bound=Callable[..., Any])


@overload
def step(function: F, /) -> F: ...
@overload
def step(
    *,
    name: str | None = None,
    key: str | None = None,
    retry: Retry | None = None,
    once: bool = False,
    raises: Errors = (),
) -> Callable[[F], F]: ...
def step(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    key: str | None = None,
    retry: Retry | None = None,
    once: bool = False,
    raises: Errors = (),
) -> Any:
    """Record each call's result in the current run. Works on sync and async functions.

    `name` is what it is recorded as. `key` names the argument that identifies a call, in place of
    its position. `retry` tries it again on the spot. `once` never repeats it, even after a crash
    inside it. `raises` lists errors that are an answer: recorded at once, and never retried.
    """
    policy.check_retry(retry)
    if once and retry:
        raise UsageError("a `once` step can't be retried", hint="drop one of once= and retry=")
    expected = policy.error_classes(raises, "raises")

    def decorate(function: Any) -> Any:
        if not callable(function):
            raise UsageError(f"{function!r:.60} is no function", hint="write @step(name=...)")
        return _wrap(function, Spec(name or name_of(function), key, retry, once, expected))

    return decorate if function is None else decorate(function)


def name_of(function: Any) -> str:
    return storable(getattr(function, "__name__", None) or type(function).__name__)


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or hasattr(function, "_castore_async")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # some built-ins have none
        return inspect.signature(lambda *args, **kwargs: None)


def _wrap(function: Callable[..., Any], spec: Spec) -> Callable[..., Any]:
    signature, execute = signature_of(function), run_async if is_async(function) else run_sync
    if spec.key is not None and spec.key not in signature.parameters:
        raise UsageError(
            f"step {spec.name!r} has no argument {spec.key!r} to use as its key",
            hint=choices_hint(str(spec.key), signature.parameters),
        )
    step_names.add(spec.name)
    names = list(signature.parameters)
    simple = all(each.kind < each.VAR_POSITIONAL for each in signature.parameters.values())

    # Not `async def`: the slot must be taken at the call, before tasks can overtake each other.
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        scope = scopes.recording_scope(spec.name, spec.once)
        if scope is None:
            return function(*args, **kwargs)
        if simple and not kwargs and len(args) == len(names):
            arguments = dict(zip(names, args, strict=True))  # what `bind` gives, much sooner
        else:
            arguments = signature.bind(*args, **kwargs).arguments
        key = arguments.get(spec.key, signature.parameters[spec.key].default) if spec.key else None
        return execute(Call(scope, spec, arguments, key), lambda: function(*args, **kwargs))

    if execute is run_async:
        cast(Any, wrapper)._castore_async = True
        getattr(inspect, "markcoroutinefunction", id)(wrapper)
    return wrapper
