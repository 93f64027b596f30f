"""Call stacks as plain records, which hold no locals and so leak no tracers."""

import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, TracebackType
from typing import NamedTuple

from .registry import hiding, is_library


class Call(NamedTuple):
    """One frame of a stack."""

    filename: str
    lineno: int
    name: str
    first_lineno: int
    offset: int  # of the instruction: it tells apart two calls on one line


Stack = tuple[Call, ...]  # outermost first

_TRACER = os.path.join("jax", "_src", "interpreters", "partial_eval.py")


def current() -> Stack:
    """The stack of the caller."""
    calls = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        line = frame.f_lineno or 0
        calls.append(Call(code.co_filename, line, code.co_name, code.co_firstlineno, frame.f_lasti))
        frame = frame.f_back
    return tuple(reversed(calls))


def users(stack: Stack) -> Stack:
    """The frames that are not a library's."""
    return tuple(call for call in stack if not is_library(call.filename))


def visible(stack: Stack) -> Stack:
    """The frames to show, which are all of them when hiding is off."""
    return users(stack) if hiding() else stack


def split(stack: Stack) -> tuple[Stack, Stack]:
    """The frames outside and inside the outermost function that JAX was tracing."""
    start = next(iter(_trace_starts(stack)), len(stack))
    return stack[:start], stack[start:]


def innermost_trace(stack: Stack) -> Stack:
    """The frames inside the innermost function that JAX was tracing."""
    starts = _trace_starts(stack)
    return stack[starts[-1] :] if starts else ()


def nest(outer: Stack, recorded: Stack) -> Stack:
    """The traced frames of an equation, given those of the equation whose body holds it.

    JAX caches traced bodies, so the `recorded` stack may run through an earlier caller.
    """
    inner = split(recorded)[1]
    callers = users(outer)
    if users(inner)[: len(callers)] == callers:
        return inner
    return outer + innermost_trace(inner)


def as_traceback(stack: Iterable[Call]) -> TracebackType | None:
    """A real traceback through `stack`, with frames that have no variables."""
    traceback = None
    for call in reversed(tuple(stack)):
        code = _blank.__code__.replace(
            co_filename=call.filename,
            co_name=call.name,
            co_qualname=call.name,
            co_firstlineno=call.first_lineno,
        )
        # An unstarted generator's frame has no caller, so it keeps nothing alive.
        frame = FunctionType(code, {"__name__": "<traced>"})().gi_frame
        traceback = TracebackType(traceback, frame, -1, call.lineno)
    return traceback


def _blank() -> Iterator[None]:
    yield


def _trace_starts(stack: Stack) -> list[int]:
    return [
        position
        for position, call in enumerate(stack)
        if call.name.startswith("trace_to_jaxpr") and call.filename.endswith(_TRACER)
    ]
