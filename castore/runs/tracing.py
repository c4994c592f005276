"""OpenTelemetry spans for attempts and steps, if the application has set it up.

They hold names, numbers and the classes of errors: never a value, nor an error's message.
"""

import sys
from typing import TYPE_CHECKING

from castore.schema.records import Stage
from castore.text import storable
from castore.values.registry import class_name

if TYPE_CHECKING:
    from contextvars import Token

    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer


def carrier() -> dict[str, str]:
    """The caller's place in a trace. Baggage is left out, since it may hold values."""
    found: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(found)
    return found


def begin(thread: str, job: Stage, attempt: int) -> "Trace | None":
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return None
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return Trace(provider.get_tracer("castore"), thread, job, attempt)


class Trace:
    """One attempt's span. Its parent is whoever staged the run, and it links to whoever runs it."""

    def __init__(self, tracer: "Tracer", thread: str, job: Stage, attempt: int) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        parent = TraceContextTextMapPropagator().extract(job.trace) if job.trace else None
        caller = trace.get_current_span().get_span_context()
        stager = trace.get_current_span(parent).get_span_context()
        is_other = caller.is_valid and caller.span_id != stager.span_id
        self._tracer = tracer
        self._attributes: dict[str, str | int] = {
            "castore.thread": storable(thread, 500),
            "castore.path": job.path,
            "castore.attempt": attempt,
        }
        self._span = tracer.start_span(
            job.path,
            parent,
            trace.SpanKind.CONSUMER,
            self._attributes,
            [trace.Link(caller)] if is_other else [],
        )

    def enter(self) -> None:
        """Make it current for good, in a context that is the attempt's own."""
        _attach(self._span)

    def end(self, status: str, error: BaseException | None) -> None:
        if self._span.is_recording():
            self._span.set_attribute("castore.status", status)
            _end(self._span, error if status in ("failed", "stalled", "held", "aborted") else None)

    def step(self, name: str, tries: int) -> "StepSpan":
        more: dict[str, str | int] = {"castore.step": name, "castore.try": tries}
        return StepSpan(self._tracer.start_span(name, attributes=self._attributes | more))


class StepSpan:
    """One try at a step. If its function gives an awaitable, it `goes_on`, and is entered again."""

    def __init__(self, span: "Span") -> None:
        self._span, self.goes_on = span, False

    def enter(self) -> None:
        self._token, self.goes_on = _attach(self._span), False

    def leave(self, error: BaseException | None) -> bool:
        """Returns whether it has ended."""
        from opentelemetry import context

        context.detach(self._token)
        if not self.goes_on:
            _end(self._span, error if isinstance(error, Exception | SystemExit) else None)
        return not self.goes_on


def _attach(span: "Span") -> "Token[Context]":
    from opentelemetry import context, trace

    return context.attach(trace.set_span_in_context(span))


def _end(span: "Span", error: BaseException | None) -> None:
    from opentelemetry.trace import StatusCode

    if error is not None:
        span.set_attribute("error.type", class_name(type(error)))
        span.set_status(StatusCode.ERROR)
    span.end()
