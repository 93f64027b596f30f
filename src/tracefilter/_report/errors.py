"""`CheckError`, and its round trip through XLA, which carries exceptions only as text."""

import re
import threading
import uuid
from types import TracebackType
from typing import Any

from .._frames import stack as stacks
from .._frames.registry import hiding, is_library
from .._frames.stack import Stack
from .report import Report

_REMEMBERED = 128
_ENVELOPE = re.compile(
    r"tracefilter\.CheckError: (?P<text>.*)\n"
    r"\(check at (?P<file>[^\n]*):(?P<line>\d+), id (?P<id>[0-9a-f]{12})\)",
    re.DOTALL,
)

_lock = threading.Lock()
_sent: dict[str, tuple[Report, Stack]] = {}


class CheckWarning(RuntimeWarning):
    """A check with `on_error="warn"` failed. `report` says how."""

    __module__ = "tracefilter"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class CheckError(RuntimeError):
    """A check failed. `report` says how."""

    __module__ = "tracefilter"

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,), self.__dict__

    @staticmethod
    def find(exc: BaseException | None) -> "CheckError | None":
        """The `CheckError` behind whatever a plain `jax.jit` raised, or `None`.

        Explicit causes (`raise ... from`) and exception groups are searched too.
        """
        pending, seen = [exc], set()
        while pending:
            exc = pending.pop(0)
            if not isinstance(exc, BaseException) or id(exc) in seen:
                continue
            seen.add(id(exc))
            if (error := unwrap(exc)) is not None:
                return error
            pending.append(exc.__cause__)
            if isinstance(exc, BaseExceptionGroup):
                pending.extend(exc.exceptions)
        return None


def envelope(report: Report, stack: Stack) -> Exception:
    """The exception for a callback to raise, such that `unwrap` finds the report again."""
    key = uuid.uuid4().hex[:12]
    with _lock:
        _sent[key] = (report, stack)
        if len(_sent) > _REMEMBERED:
            del _sent[next(iter(_sent))]
    text = f"{report}\n(check at {report.filename}:{report.lineno}, id {key})"
    return _Envelope(text)


class _Envelope(Exception):
    """Prints under `CheckError`'s name, which is how XLA's text of it begins."""

    __module__ = "tracefilter"
    __qualname__ = "CheckError"


def unwrap(exc: BaseException) -> CheckError | None:
    """`exc` as a `CheckError`, if it is one or is XLA's text of one. Leaves `exc` untouched."""
    if isinstance(exc, CheckError):
        return exc
    # XLA's errors are RuntimeErrors, or ValueErrors once jit's C++ dispatch is in use.
    if not isinstance(exc, RuntimeError | ValueError) or not exc.args:
        return None
    match = _ENVELOPE.search(exc.args[0]) if isinstance(exc.args[0], str) else None
    if match is None:
        return None
    # An old failure, or one from another process, has only its text.
    bare = Report(match["text"], (), match["file"], int(match["line"]))
    report, stack = _sent.get(match["id"], (bare, ()))
    return CheckError(report).with_traceback(trimmed(exc.__traceback__, stack))


def trimmed(live: TracebackType | None, traced: Stack = ()) -> TracebackType | None:
    """The visible frames of `live`, followed by those of `traced`. Never empty unless both are."""
    result = stacks.as_traceback(stacks.visible(traced))
    entries = _entries(live)
    shown = [e for e in entries if not (hiding() and is_library(e.tb_frame.f_code.co_filename))]
    if result is None and not shown:
        result, shown = stacks.as_traceback(traced[-1:]), entries[-1:]
    for entry in reversed(shown):
        result = TracebackType(result, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return result


def _entries(entry: TracebackType | None) -> list[TracebackType]:
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries
