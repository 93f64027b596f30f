"""Holds Ctrl-C back until the caller has stored the results of a donating call.

Without a check such a call returns at once, and Ctrl-C lands later, where the program reads a
value. With a check it lands in our wait, when the old state is gone and nobody has the new. So the
callers are traced, as by a debugger, and the interrupt is raised at the first of these places:

- in front of a later call in the same block, once no variable has a deleted array;
- in front of the same call, when a loop comes round to it, if it is in a `try` or no outer function
  has one;
- where the program reads a value, once the old state is dropped;
- at the end of the script or the cell.

Each later checked call takes the place of the first. A program may keep deleted arrays for good, so
after some seconds they no longer count for a loop or a read. Any other place could skip the exit of
a `with` block, or lie outside the caller's `try`.
"""

import dis
import functools
import gc
import sys
import time
import traceback
import weakref
from collections import deque
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax

from .._compat.calls.flagged import INTERRUPTS
from .._compat.calls.reviving import is_deleted
from .._compat.frames import is_in_jit, reads_a_value
from .._frames.registry import is_library
from .._frames.stack import is_installed
from .._frames.trimming import is_ours
from .history.log import Log

_PATIENCE_SECONDS = 3.0
_SEARCHED_OBJECTS = 200_000  # for each frame

Arrays = list[weakref.ref[object]]


def hold(interrupt: BaseException, old_state: Iterable[object]) -> None:
    """Raise `interrupt` later. `old_state` are the arrays that the call has deleted."""
    # Its traceback has our frames, which would keep the old state.
    _Held(interrupt.with_traceback(None), old_state).start(sys._getframe(1))


def is_holding() -> bool:
    return isinstance(sys.gettrace(), _Held)


class _Held:
    """The trace function of the thread. It keeps no frame, since they hold the old state."""

    def __init__(self, interrupt: BaseException, old_state: Iterable[object]) -> None:
        self._interrupt = interrupt
        self._old_state: Arrays = [weakref.ref(x) for x in old_state]
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        self._debugger = sys.gettrace()

    def start(self, innermost: FrameType) -> None:
        outer: Arrays = []
        has_seen_the_script = False
        for frame, _ in reversed(list(traceback.walk_stack(innermost))):
            filename = frame.f_code.co_filename
            if is_library(filename):
                continue
            # The variables of pytest or IPython lead to every array that there is.
            own = [] if is_installed(filename) else _find_deleted(frame)
            is_script = frame.f_code.co_name == "<module>" and not is_installed(filename)
            is_outermost_script = is_script and not has_seen_the_script
            frame.f_trace = _Caller(self, frame, outer, own + self._old_state, is_outermost_script)
            frame.f_trace_opcodes = True
            outer = outer + own
            has_seen_the_script |= is_script
        sys.settrace(self)

    def is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def __call__(self, frame: FrameType, event: str, arg: object) -> None:
        """Python calls this when a function starts."""
        if frame.f_code is Log.read.__code__:  # The program has gone on to another checked call.
            self.stop(frame)
            self.start(frame)
        if not reads_a_value(frame.f_code.co_filename, frame.f_code.co_name):
            return
        for caller, _ in traceback.walk_stack(frame):
            if is_ours(caller.f_code.co_filename) or is_in_jit(caller.f_code.co_filename):
                return  # Another call is under way.
            if isinstance(caller.f_trace, _Caller):
                if _are_dropped(self._old_state, caller) or self.is_overdue():
                    raise self.release(frame)
                return

    def stop(self, innermost: FrameType) -> None:
        for frame, _ in traceback.walk_stack(innermost):
            if isinstance(frame.f_trace, _Caller):
                frame.f_trace, frame.f_trace_opcodes = frame.f_trace.earlier
        sys.settrace(self._debugger)

    def release(self, frame: FrameType) -> BaseException:
        """Stop tracing, and give the interrupt for a trace function to raise."""
        self.stop(frame)
        if self._debugger is not None:
            # Python turns tracing off when a trace function raises. This turns it on again.
            sys.setprofile(functools.partial(self._resume_debugger, sys.getprofile()))
        return self._interrupt

    def _resume_debugger(self, profiler: Any, *event: object) -> None:
        sys.settrace(self._debugger)
        sys.setprofile(profiler if callable(profiler) else None)


class _Caller:
    """The trace function of one frame. `outer` and `own` are the deleted arrays in variables."""

    def __init__(
        self, held: _Held, frame: FrameType, outer: Arrays, own: Arrays, is_script: bool
    ) -> None:
        self._held, self._outer, self._own, self._is_script = held, outer, own, is_script
        self._place = _find_place(frame.f_code, frame.f_lasti)
        self.earlier = frame.f_trace, frame.f_trace_opcodes

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "exception" and issubclass(arg[0], INTERRUPTS):
            self._held.stop(frame)  # A second Ctrl-C has overtaken this one.
        elif self._is_due(frame, event):
            raise self._held.release(frame)

    def _is_due(self, frame: FrameType, event: str) -> bool:
        if event == "return":
            return self._is_script
        if event == "opcode" and frame.f_lasti == self._place.call:
            is_safe = self._place.is_in_a_try or _are_dropped(self._outer, frame)
            return is_safe or self._held.is_overdue()
        if event == "opcode" and frame.f_lasti in self._place.later_calls:
            return _are_dropped(self._outer + self._own, frame)
        return False


class _Place(NamedTuple):
    """Where a frame stands, as offsets of instructions."""

    call: int
    later_calls: set[int]  # in the same block
    is_in_a_try: bool


@functools.lru_cache(maxsize=128)
def _find_place(code: CodeType, offset: int) -> _Place:
    bytecode: Any = dis.Bytecode(code)
    names = {instruction.offset: instruction.opname for instruction in bytecode}

    def handler_at(offset: int) -> int | None:
        entries = bytecode.exception_entries
        return next((entry.target for entry in entries if entry.start <= offset < entry.end), None)

    call = max(start for start in names if start <= offset)
    later_calls = set[int]()
    for start in (start for start in names if start > call):
        if handler_at(start) != handler_at(call):
            break
        if names[start] in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            later_calls.add(start)

    handlers, handler = [], handler_at(call)
    while handler is not None and handler not in handlers:
        handlers.append(handler)
        handler = handler_at(handler)
    # The handler of a `with` starts as that of a `try` does, and then calls `__exit__`.
    is_in_a_try = any(
        names[start] == "PUSH_EXC_INFO" and names[start + 2] != "WITH_EXCEPT_START"
        for start in handlers
    )
    return _Place(call, later_calls, is_in_a_try)


def _find_deleted(frame: FrameType) -> Arrays:
    """The deleted arrays that its variables lead to. No code of the user's is run."""
    found: Arrays = []
    pending, seen = deque(frame.f_locals.values()), set[int]()
    while pending and len(seen) < _SEARCHED_OBJECTS:
        value = pending.popleft()
        kind = type(value)
        if id(value) in seen or issubclass(kind, ModuleType | FunctionType | FrameType | type):
            continue
        seen.add(id(value))
        if issubclass(kind, jax.Array) and is_deleted(value):
            found.append(weakref.ref(value))
        else:
            pending.extend(gc.get_referents(value))
    return found


def _are_dropped(arrays: Arrays, frame: FrameType) -> bool:
    # Before Python 3.13 the variables are a copy, which keeps the arrays until it is read again.
    len(frame.f_locals)
    return all(reference() is None for reference in arrays)
