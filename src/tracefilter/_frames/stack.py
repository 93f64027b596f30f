"""Frame stacks as plain records, which hold no locals and so leak no tracers."""

import functools
import inspect
import itertools
import os
import re
import sys
import sysconfig
import traceback
import warnings
from types import FrameType
from typing import NamedTuple

from .._compat.frames import is_in_jit, starts_a_trace
from .._values.text import one_line
from .registry import hiding, is_library, library_of

_FOLDERS = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts"))
_INSTALLED = ("<frozen ", "<string>", *(os.path.join(folder, "") for folder in _FOLDERS))
_PACKAGE = re.compile(r".*[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")


class Frame(NamedTuple):
    """One frame of a stack."""

    filename: str
    lineno: int
    name: str
    first_lineno: int
    offset: int  # of the instruction: it tells apart two calls on one line


Stack = tuple[Frame, ...]  # outermost first


def current() -> Stack:
    """The stack of the caller."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        line = frame.f_lineno or 0
        frames.append(
            Frame(code.co_filename, line, code.co_name, code.co_firstlineno, frame.f_lasti)
        )
        frame = frame.f_back
    return tuple(reversed(frames))


def users(stack: Stack) -> Stack:
    """The frames that are not a library's."""
    return tuple(frame for frame in stack if not is_library(frame.filename))


def to_user(stack: Stack) -> Stack:
    """`stack` as far as the innermost frame of the user's, or nothing if it has none."""
    depth = len(stack)
    while depth and is_library(stack[depth - 1].filename):
        depth -= 1
    return stack[:depth]


def is_installed(filename: str) -> bool:
    """Whether a file is of the standard library or of an installed package."""
    return filename.startswith(_INSTALLED) or bool(_PACKAGE.match(filename))


def package_of(filename: str) -> str | None:
    """The name of the registered library or the installed package that holds a file."""
    if is_library(filename):
        return library_of(filename)
    found = _PACKAGE.match(filename)
    return found[1] if found else None


def to_own(stack: Stack) -> Stack:
    """`stack` as far as the innermost frame that is in no library and no installed package."""
    from_text: Stack = ()
    for depth in range(len(stack), 0, -1):
        filename = stack[depth - 1].filename
        if not (is_library(filename) or is_installed(filename)):
            return stack[:depth]
        if filename == "<string>" and not from_text:  # Generated code, or that of `python -c`.
            from_text = stack[:depth]
    return from_text


def own(stack: Stack) -> Stack:
    """`users`, less what only started the program, such as pytest, IPython or a thread."""
    frames = users(stack)
    if frames and is_installed(frames[-1].filename):  # Then so is the user's own code.
        return frames
    return tuple(frame for frame in frames if not is_installed(frame.filename))


def visible(stack: Stack) -> Stack:
    """The frames to show, which are all of them when hiding is off."""
    return users(stack) if hiding() else stack


def split(stack: Stack) -> tuple[Stack, Stack]:
    """The frames outside and inside the outermost function that JAX was tracing."""
    start = next(iter(_trace_starts(stack)), len(stack))
    return stack[:start], stack[start:]


def traced_part(stack: Stack) -> Stack:
    """The frames of `stack` inside the program that is being compiled now.

    If an earlier call traced them, only those in the innermost jit are sure to apply.
    """
    outside, inside = split(stack)
    if users(outside) == users(current()):
        return inside
    jits = [position for position, frame in enumerate(inside) if is_in_jit(frame.filename)]
    return inside[jits[-1] :] if jits else inside


def beyond(stack: Stack, live: Stack) -> Stack:
    """The frames of `stack` after those that it shares with `live`."""
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(stack, live, strict=False))
    return stack[len(list(shared)) :]


def innermost(stack: Stack) -> Frame:
    """The innermost frame of the user's, or failing that the innermost."""
    return (users(stack) or stack or (Frame("<unknown>", 0, "", 0, 0),))[-1]


def warn_at_users_line(text: str) -> None:
    """Give a `RuntimeWarning` that names the user's line, however deep the caller is below it."""
    line = innermost(current())
    warn_at(RuntimeWarning(one_line(text)), line.filename, line.lineno)


def warn_at(warning: Warning, filename: str, lineno: int) -> None:
    """Give a warning as that line would, so that a filter can select it by its module."""
    warnings.warn_explicit(warning, type(warning), filename, lineno, _find_module(filename))


@functools.lru_cache(maxsize=256)
def _find_module(filename: str) -> str:
    """Return the name of the module with this code. A notebook's cell is in `__main__`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename == filename:
            return str(frame.f_globals.get("__name__", "__main__"))
    for name, module in list(sys.modules.items()):
        # Unlike `getattr`, this does not set a lazy module loading.
        if inspect.getattr_static(module, "__file__", None) == filename:
            return name
    return "__main__"


def nest(callers: Stack, stack: Stack) -> Stack:
    """The traced frames of `stack`, given the frames that lead to the body it was traced in.

    JAX caches traced bodies, so `stack` may run through an earlier caller.
    """
    inside, lines = split(stack)[1], _lines(callers)
    if _lines(inside)[: len(lines)] == lines:
        return inside
    return callers + inside[_trace_starts(inside)[-1] :] if inside else callers


def _lines(stack: Stack) -> list[tuple[str, int]]:
    return [(frame.filename, frame.lineno) for frame in users(stack)]


def _trace_starts(stack: Stack) -> list[int]:
    return [i for i, frame in enumerate(stack) if starts_a_trace(frame.filename, frame.name)]
