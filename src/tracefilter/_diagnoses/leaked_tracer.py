"""A tracer that has outlived its function: what holds it, and which function stored it there."""

import ast
import functools
import inspect
import itertools
import linecache
import operator
from collections.abc import Callable, Iterator, Sequence

from .._compat import tracers
from .._frames.entries import LiveFrame
from .._frames.expressions import nodes_of
from .._frames.failing_line import find_named_values
from .._frames.holders import IN_A_CACHE, Held, find_held, list_own_frames, list_variables
from .._frames.registry import is_library
from .._trees.kinds import is_a
from .._values.text import one_line
from .diagnosis import Case, Diagnosis, keep_link, name_traced, read_text

_STORING_METHODS = ("append", "extend", "insert", "setdefault", "update")


def diagnose(case: Case) -> Diagnosis | None:
    text = read_text(case.exception)
    if is_a(case.exception, "jax.errors.UnexpectedTracerError"):
        is_wanted = functools.partial(_is_described, text)
    elif is_a(case.exception, "jax.errors.JAXTypeError"):  # such as that of `float(leaked)`
        offender = tracers.find_offender(case.stack)
        if offender is None or not tracers.has_leaked(offender, case.stack):
            return None
        is_wanted = functools.partial(operator.is_, offender)
    else:
        return None
    frames = list_own_frames(case.frames)
    held = _find_holder(frames, is_wanted)
    if held is None:
        return None

    function, transformation = tracers.describe_function(held.value) or ("", "")
    storer = name_traced(function, transformation) if function else "a function under grad or vmap"
    lines = [one_line(f"{held.path} holds a tracer from {storer}, which has returned.")]
    if place := _find_store(held):
        lines.append(f"It was stored at {case.quote(*place)}")
    fix = f"Return that value from {function or 'it'} instead, and store it outside."
    on_line = find_held(find_named_values(frames[-1]), lambda value: value is held.value)
    if IN_A_CACHE in held.path or any(map(_is_a_cached_property, [held, *on_line])):
        fix = "That function caches its results, so have it compute them with NumPy."
    lines.append(one_line(fix))
    headline = text.partition("\n")[0].partition(" A function transformed")[0]
    return Diagnosis(tuple(lines), message=keep_link(headline, text), silences_others=True)


def _is_a_cached_property(held: Held) -> bool:
    """Whether it is the value of one, or a part of that."""
    for holder, part in itertools.pairwise(held.list_way()):
        attribute = inspect.getattr_static(type(holder.value), part.step[1:], None)
        if type(attribute) is functools.cached_property:
            return True
    return False


def _is_described(message: str, value: object) -> bool:
    return tracers.is_tracer(value) and tracers.is_described_in(message, value)


def _find_holder(frames: Sequence[LiveFrame], is_wanted: Callable[[object], bool]) -> Held | None:
    """A container comes before a bare variable, which may only have been given the tracer."""
    on_lines = [named for frame in frames for named in find_named_values(frame)]
    bare = None
    for variables in on_lines, list_variables(frames):
        for held in find_held(variables, is_wanted):
            if not held.path.isidentifier():
                return held
            bare = bare or held
    return bare


def _find_store(held: Held) -> tuple[str, int] | None:
    """The line that writes to a step of its path, if its makers have just one."""
    places = set()
    for code, _ in tracers.list_makers(held.value):
        if is_library(code.co_filename) or code.co_name == "<module>":
            continue
        lines = {line for *_, line in code.co_lines()}
        for node in nodes_of("".join(linecache.getlines(code.co_filename))):
            if getattr(node, "lineno", 0) in lines:
                steps = _list_written_steps(node, code.co_varnames)
                if any(_has_step(held.path, step) for step in steps):
                    places.add((code.co_filename, node.lineno))  # type: ignore[attr-defined]
    return places.pop() if len(places) == 1 else None


def _list_written_steps(node: ast.AST, local_names: Sequence[str]) -> Iterator[str]:
    """Such as `.weights` for `self.weights = ...`, and `log` for `log.append(...)`."""
    match node:
        case ast.Call(ast.Attribute(target, method)) if method in _STORING_METHODS:
            pass
        case ast.Attribute(ctx=ast.Store()) | ast.Name(ctx=ast.Store()):
            target = node
        case ast.Subscript(owner, key, ast.Store()):
            target = node if isinstance(key, ast.Constant) else owner
        case _:
            return
    match target:
        case ast.Attribute(_, name):
            yield f".{name}"
        case ast.Subscript(_, ast.Constant(constant)):
            yield f"[{constant!r}]"
        case ast.Name(name) if name not in local_names:
            yield name


def _has_step(path: str, step: str) -> bool:
    return step in path.replace(".", "\0.").replace("[", "\0[").split("\0")
