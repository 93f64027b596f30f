"""The warnings of checks. One that fails very often is slowed down, and its failures counted."""

import atexit
import dataclasses
import threading
import time
import weakref
from collections.abc import Callable

from .._frames.stack import warn_at
from .._report.errors import CheckWarning
from .._report.notes import Note, Remark
from .._report.report import Report
from .._values.text import plural
from .check import Check

_BURST = 10  # warnings from one check before it is slowed down
_PAUSE = 10.0  # seconds between its later warnings


@dataclasses.dataclass(eq=False)
class _Allowance:
    left: float
    updated: float
    skipped: int = 0


_lock = threading.Lock()
_allowances: weakref.WeakKeyDictionary[Check, _Allowance] = weakref.WeakKeyDictionary()
# These outlive their checks, so that no count is lost with a function that has been dropped.
_held_back: dict[_Allowance, Report] = {}


def warn(report: Report) -> None:
    warn_at(CheckWarning(report), report.filename, report.lineno)


def admit(check: Check, times: int, bare: Callable[[], Report]) -> list[Note] | None:
    """The notes to add to a warning, or `None` if the check has warned too often to do so now."""
    with _lock:
        now = time.monotonic()
        allowance = _allowances.setdefault(check, _Allowance(_BURST, now))
        allowance.left = min(_BURST, allowance.left + (now - allowance.updated) / _PAUSE)
        allowance.updated = now
        if allowance.left < 1:
            allowance.skipped += times
            if allowance not in _held_back:
                _held_back[allowance] = bare()
            return None
        allowance.left -= 1
        _held_back.pop(allowance, None)
        others, allowance.skipped = allowance.skipped + times - 1, 0
        notes = [Note(Remark.FAILED_MORE, plural(others, "other time"))] if others else []
        return notes + ([Note(Remark.THROTTLED, f"{_PAUSE:g}")] if allowance.left < 1 else [])


@atexit.register
def warn_of_held_back() -> None:
    """Give one warning for each check that has failed since its last."""
    while True:
        with _lock:
            if not _held_back:
                return
            report = _held_back.pop(allowance := next(iter(_held_back)))
            count, allowance.skipped = allowance.skipped, 0
        message = f"{report.message}: {plural(count, 'more time')} since its last warning"
        warn(dataclasses.replace(report, message=message))
