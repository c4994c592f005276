"""What type checkers see of `Store.run`, `arun` and `stage`.

A ParamSpec can't be joined with a keyword such as `thread`. So these check the first three
positional arguments against the handler, and give its result type.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, Protocol, TypeVar, cast, overload

from castore.runs.options import Options
from castore.thread import Thread

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
T = TypeVar("T")


class seen_as(Generic[T]):
    """A decorator that changes a method's type, and nothing else."""

    def __call__(self, method: Callable[..., object]) -> T:
        return cast(T, method)


class Run(Protocol):
    @overload
    def __call__(
        self, handler: Callable[..., Awaitable[T]], /, *, thread: str, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self,
        handler: Callable[Concatenate[A, ...], Awaitable[T]],
        a: A,
        /,
        *,
        thread: str,
        **kwargs: Any,
    ) -> T: ...
    @overload
    def __call__(
        self,
        handler: Callable[Concatenate[A, B, ...], Awaitable[T]],
        a: A,
        b: B,
        /,
        *,
        thread: str,
        **kwargs: Any,
    ) -> T: ...
    @overload
    def __call__(
        self,
        handler: Callable[Concatenate[A, B, C, ...], Awaitable[T]],
        a: A,
        b: B,
        c: C,
        /,
        *more: Any,
        thread: str,
        **kwargs: Any,
    ) -> T: ...
    @overload
    def __call__(self, handler: Callable[..., T], /, *, thread: str, **kwargs: Any) -> T: ...
    @overload
    def __call__(
        self, handler: Callable[Concatenate[A, ...], T], a: A, /, *, thread: str, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self,
        handler: Callable[Concatenate[A, B, ...], T],
        a: A,
        b: B,
        /,
        *,
        thread: str,
        **kwargs: Any,
    ) -> T: ...
    @overload
    def __call__(
        self,
        handler: Callable[Concatenate[A, B, C, ...], T],
        a: A,
        b: B,
        c: C,
        /,
        *more: Any,
        thread: str,
        **kwargs: Any,
    ) -> T: ...
    @overload
    def __call__(self, handler: Options, /, *args: Any, thread: str, **kwargs: Any) -> Any: ...


class AsyncRun(Protocol):
    @overload
    async def __call__(
        self, handler: Callable[..., Awaitable[T]], /, *, thread: str, **kwargs: Any
    ) -> T: ...
    @overload
    async def __call__(
        self,
        handler: Callable[Concatenate[A, ...], Awaitable[T]],
        a: A,
        /,
        *,
        thread: str,
        **kwargs: Any,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        handler: Callable[Concatenate[A, B, ...], Awaitable[T]],
        a: A,
        b: B,
        /,
        *,
        thread: str,
        **kwargs: Any,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        handler: Callable[Concatenate[A, B, C, ...], Awaitable[T]],
        a: A,
        b: B,
        c: C,
        /,
        *more: Any,
        thread: str,
        **kwargs: Any,
    ) -> T: ...
    @overload
    async def __call__(self, handler: Callable[..., T], /, *, thread: str, **kwargs: Any) -> T: ...
    @overload
    async def __call__(
        self, handler: Callable[Concatenate[A, ...], T], a: A, /, *, thread: str, **kwargs: Any
    ) -> T: ...
    @overload
    async def __call__(
        self,
        handler: Callable[Concatenate[A, B, ...], T],
        a: A,
        b: B,
        /,
        *,
        thread: str,
        **kwargs: Any,
    ) -> T: ...
    @overload
    async def __call__(
        self,
        handler: Callable[Concatenate[A, B, C, ...], T],
        a: A,
        b: B,
        c: C,
        /,
        *more: Any,
        thread: str,
        **kwargs: Any,
    ) -> T: ...
    @overload
    async def __call__(
        self, handler: Options, /, *args: Any, thread: str, **kwargs: Any
    ) -> Any: ...


class Stage(Protocol):
    @overload
    def __call__(
        self, handler: Callable[..., object], /, *, thread: str, **kwargs: Any
    ) -> Thread: ...
    @overload
    def __call__(
        self, handler: Callable[Concatenate[A, ...], object], a: A, /, *, thread: str, **kwargs: Any
    ) -> Thread: ...
    @overload
    def __call__(
        self,
        handler: Callable[Concatenate[A, B, ...], object],
        a: A,
        b: B,
        /,
        *,
        thread: str,
        **kwargs: Any,
    ) -> Thread: ...
    @overload
    def __call__(
        self,
        handler: Callable[Concatenate[A, B, C, ...], object],
        a: A,
        b: B,
        c: C,
        /,
        *more: Any,
        thread: str,
        **kwargs: Any,
    ) -> Thread: ...
    @overload
    def __call__(
        self, handler: Options | str, /, *args: Any, thread: str, **kwargs: Any
    ) -> Thread: ...
