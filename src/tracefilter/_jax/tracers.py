"""What a tracer was computed from, read off the tracer and the frames of an error.

Any error may lead here, so this imports JAX only once a tracer has been found.
"""

import collections
import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from .frames import is_in_jit, is_jaxs_own, starts_a_trace

Tracer = Any

# Where the frame of JAX's that raises holds the value that it needed.
_OFFENDING_VARIABLES = ("arg", "val", "shape", "idx", "length", "self")


class Input(NamedTuple):
    """An argument of a function that was being traced."""

    name: str  # such as `config['size']`
    function: str
    transformation: str  # such as "jit" or "scan"
    given: object = None  # what a jit was given for it
    siblings: Sequence[object] = ()  # what it was given for all leaves of that argument


def is_tracer(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("jax.core"), "Tracer", ()))


def find_offender(stack: Sequence[FrameType]) -> Tracer | None:
    """The tracer whose value was needed by the last of these frames."""
    if not (stack and is_jaxs_own(stack[-1].f_code.co_filename)):
        return None
    variables = stack[-1].f_locals
    for name in _OFFENDING_VARIABLES:
        if found := _list_tracers([variables.get(name)]):
            return found[0]
    return None


def _list_tracers(values: Iterable[object]) -> list[Tracer]:
    found = []
    for value in values:
        if is_tracer(value):
            found.append(value)
        elif isinstance(value, slice):
            found += _list_tracers([value.start, value.stop, value.step])
        elif isinstance(value, tuple | list):
            found += _list_tracers(value)
    return found


def peel(tracer: Tracer) -> tuple[Tracer | None, bool]:
    """The tracer of a jaxpr below any of `grad` and `vmap`, and whether a `vmap` maps it."""
    is_mapped = False
    while is_tracer(tracer) and not _is_of_a_jaxpr(tracer):
        slots = dir(type(tracer))
        is_mapped |= "batch_dim" in slots and tracer.batch_dim is not None
        inner = next((name for name in ("primal", "val") if name in slots), None)
        tracer = getattr(tracer, inner) if inner else None
    return (tracer if is_tracer(tracer) else None), is_mapped


def _is_of_a_jaxpr(tracer: Tracer) -> bool:
    return type(tracer).__name__ == "DynamicJaxprTracer"


def list_ancestors(tracer: Tracer) -> list[Tracer]:
    """It and all that it was computed from, nearest first, also in the traces around its own."""
    found, queue = {id(tracer): tracer}, collections.deque([tracer])
    while queue:
        current = queue.popleft()
        if current.parent is not None:
            parents = current.parent.in_tracers
        else:
            parents = [peel(read_constant(current))[0]]
        for parent in parents:
            if parent is not None and id(parent) not in found:
                found[id(parent)] = parent
                queue.append(parent)
    return list(found.values())


def is_root(tracer: Tracer) -> bool:
    """Whether it is an input or a constant."""
    return tracer.parent is None


def read_constant(tracer: Tracer) -> object:
    """The value that a root stands for, if the traced function closed over it."""
    if type(tracer.val).__name__ == "Literal":
        return tracer.val.val
    constant = tracer._trace.frame.constvar_to_val.get(tracer.val)
    return constant.canonical if type(constant).__name__ == "Constants" else constant


def read_input(tracer: Tracer, stack: Sequence[FrameType]) -> Input | None:
    """What a root stands for, if it is an argument."""
    inputs, info = tracer._trace.frame.invars, tracer._debug_info
    position = next((n for n, variable in enumerate(inputs) if variable is tracer.val), None)
    if position is None:
        return None
    names = info.arg_names or [""] * len(inputs)
    found = Input(names[position], info.func_name, info.traced_for)
    given = _find_arguments_of_jit(tracer, stack)
    if len(given) != len(inputs):
        return found
    argument = _strip_path(names[position])
    siblings = [x for name, x in zip(names, given, strict=True) if _strip_path(name) == argument]
    return found._replace(given=given[position], siblings=siblings)


def _strip_path(name: str) -> str:
    return name.replace("[", ".").partition(".")[0]


def _find_arguments_of_jit(tracer: Tracer, stack: Sequence[FrameType]) -> Sequence[object]:
    """The leaves that were given to the jit which made `tracer`, if a jit did."""
    given: Sequence[object] = ()
    for frame in stack:
        code = frame.f_code
        if code.co_name == "_infer_params" and is_in_jit(code.co_filename):
            given = frame.f_locals.get("dynargs", ())
        elif trace := _find_trace(frame):
            if trace is tracer._trace:
                return given
            given = ()
    return ()


def _find_trace(frame: FrameType) -> object:
    is_start = starts_a_trace(frame.f_code.co_filename, frame.f_code.co_name)
    return frame.f_locals.get("trace") if is_start else None


def has_leaked(tracer: Tracer, stack: Sequence[FrameType]) -> bool:
    """Whether the function that made it had returned before the error of these frames."""
    inner, _ = peel(tracer)
    frame: FrameType | None = stack[-1]
    while frame is not None:  # This also goes through those outside the traceback.
        if inner is None or _find_trace(frame) is inner._trace:
            return False
        frame = frame.f_back
    return True


def describe_function(tracer: Tracer) -> tuple[str, str] | None:
    """The name of the function that was traced to make it, and the transformation that did so."""
    inner, _ = peel(tracer)
    info = None if inner is None else inner._debug_info
    return None if info is None else (info.func_name, info.traced_for)


def is_described_in(message: str, tracer: Tracer) -> bool:
    """Whether JAX's message on a leak fits this tracer."""
    from jax.extend import source_info_util

    parts = [f"with type {tracer.aval.str_short()} wrapped in a {type(tracer).__name__}"]
    if _is_of_a_jaxpr(tracer):
        parts += [tracer._debug_info.func_src_info, source_info_util.summarize(tracer._line_info)]
    return all(part in message for part in parts)


def list_makers(tracer: Tracer) -> list[tuple[Any, int]]:
    """The code and the line of each frame in which it was made, innermost first."""
    inner, _ = peel(tracer)
    source = None if inner is None else inner._line_info
    if source is None or source.traceback is None:
        return []
    line = type(source.traceback).code_addr2line
    return [(code, line(code, at)) for code, at in zip(*source.traceback.raw_frames(), strict=True)]


def has_effects(tracer: Tracer) -> bool:
    """Whether it was read from a Ref, a callback or the like."""
    return tracer.parent is not None and bool(tracer.parent.effects)
