"""Calls made with `wait=False` whose flags have not been read. A thread has at most one."""

import atexit
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass

from .._checks.warning import warn_of_held_back
from .._compat.types import XLA_ERRORS
from .._frames import stack as stacks
from .._integrations.printing import print_exception
from .._report.errors import is_a_checks_error, tidy
from .._values.text import short_path


@dataclass(frozen=True, eq=False)
class _Pending:
    read_flag: Callable[[], int]
    finish: Callable[[stacks.Stack], None]  # called if the flag is set, or cannot be read
    thread: threading.Thread
    stack: stacks.Stack


_lock = threading.Lock()
calls: list[_Pending] = []


def wait() -> None:
    """Block until every call made with `wait=False` is done.

    It also gives the count of any warnings that were held back because a check failed too often.

    Raises:
        CheckError: For the first of those calls in which a check failed.

    Example:
        >>> import tracefilter
        >>> step = tracefilter.jit(lambda x: tracefilter.raise_if(x, x < 0, "negative"), wait=False)
        >>> result = step(-1)
        >>> try:
        ...     tracefilter.wait()
        ... except tracefilter.CheckError as error:
        ...     print(error.report.message)
        negative
    """
    __tracebackhide__ = True
    try:
        for call in list(calls):
            _finish(call)
    except Exception as error:
        tidy(error)
        raise
    finally:
        warn_of_held_back()


def add(read_flag: Callable[[], int], finish: Callable[[stacks.Stack], None]) -> None:
    _print_at_exit()
    with _lock:
        calls.append(_Pending(read_flag, finish, threading.current_thread(), stacks.current()))


def finish_earlier() -> None:
    """Finish this thread's calls. The next one must not take the state that a replay may need."""
    for call in list(calls):
        if call.thread is threading.current_thread():
            _finish(call)


def _finish(call: _Pending) -> None:
    has_failed = _has_failed(call)  # Wait first, so that Ctrl-C leaves the call to be read later.
    if not _claim(call) or not has_failed:
        return
    try:
        call.finish(call.stack)
    except Exception as error:
        if is_a_checks_error(error):
            line = stacks.innermost(call.stack)
            where = f"{short_path(line.filename)}:{line.lineno}"
            error.add_note(f"It failed in the call at {where} (wait=False), 1 call ago.")
        raise


def _claim(call: _Pending) -> bool:
    """Another thread may be in `wait`, and only one may report a call."""
    with _lock:
        is_unclaimed = call in calls
        if is_unclaimed:
            calls.remove(call)
    return is_unclaimed


def _has_failed(call: _Pending) -> bool:
    try:
        return bool(call.read_flag())
    except XLA_ERRORS:
        return True


@functools.cache
def _print_at_exit() -> None:
    @atexit.register
    def drain() -> None:
        while calls:
            try:
                wait()
            except Exception as error:  # noqa: BLE001  Nobody is left to catch it.
                print_exception(error)
