"""A static argument that cannot be hashed: the path of the field that is at fault."""

import ast
import inspect
import re
from typing import Any

from .._frames.entries import LiveFrame
from .._frames.expressions import expression_at
from .._frames.failing_line import find_named_values
from .._frames.holders import Held, Named, find_held, is_array, list_own_frames, list_stored
from .._jax import tracers
from .._jax.frames import read_static_arguments
from .._libraries.catalogue import hashes_its_leaves
from .diagnosis import Case, Diagnosis, read_text

_HEADLINE = "Non-hashable static arguments are not supported."
_ROOT = re.compile(r"hash an object of type <class '(?:[^']*\.)?([^'.]+)'>")
_CULPRIT = re.compile(r"^TypeError: .*unhashable type: '(?:[^']*\.)?([^'.]+)'", re.MULTILINE)
_DEEPEST = 50
_FIXES = {
    "list": "Make it a tuple.",
    "set": "Make it a frozenset.",
    "dict": "Make it a frozen dataclass, or a tuple of its items.",
}


def diagnose(case: Case) -> Diagnosis | None:
    text = read_text(case.exception) if isinstance(case.exception, ValueError) else ""
    if not text.startswith(_HEADLINE):
        return None
    # The message holds a traceback of its own, down from the start of the program.
    last_line = text.rstrip().rpartition("\n")[2]
    root, culprit, frames = _ROOT.search(text), _CULPRIT.search(text), list_own_frames(case.frames)
    found = (
        _find_fields(frames[-1], root[1], culprit[1], text) if root and culprit and frames else []
    )
    if len(found) != 1:
        reason = f"{root[0].replace('hash', 'Hashing', 1)} raised" if root else "Hashing raised"
        return Diagnosis(message=f"{_HEADLINE} {reason} {last_line}")
    return Diagnosis(lines=_word(found[0]), message=_HEADLINE)


def _find_fields(frame: LiveFrame, root: str, culprit: str, text: str) -> list[Held]:
    """The field at fault in each argument that fits the message."""
    is_filtered = root == "tuple" and "PyTreeDef(" in text  # as Equinox's jit packs its arguments
    found = []
    for name, value in _list_static_arguments(frame):
        if is_filtered or type(value).__name__ == root:
            held = _find_unhashable(Held(value, name), is_filtered, _DEEPEST)
            if held and type(held.value).__name__ == culprit:
                found.append(held)
    if len(found) > 1 and not re.search(r"[Aa]rray\(", text):  # The message shows the object.
        return [held for held in found if not _holds_an_array(held)]
    return found


def _list_static_arguments(frame: LiveFrame) -> list[Named]:
    """The arguments of the failing call, less those that its jit is known to trace."""
    call = expression_at(frame.live.f_code, frame.offset)
    if not isinstance(call, ast.Call):
        return []
    values = dict(find_named_values(frame))
    static = read_static_arguments(values.get(ast.unparse(call.func)))
    given: list[tuple[object, ast.expr]] = [*enumerate(call.args)]
    given += [(keyword.arg, keyword.value) for keyword in call.keywords]
    if isinstance(call.func, ast.Attribute):  # A method counts `self`, so its positions differ.
        given, static = [*given, (None, call.func.value)], None
    arguments = []
    for key, node in given:
        name = ast.unparse(node).removeprefix("*")
        if name not in values:
            continue
        is_spread = isinstance(node, ast.Starred) or any(
            node is x.value for x in call.keywords if not x.arg
        )
        if is_spread:
            arguments += [(name + step, item) for step, item in list_stored(values[name])]
        elif not static or key in static:
            arguments.append((name, values[name]))
    return arguments


def _find_unhashable(held: Held, is_filtered: bool, depth: int) -> Held | None:
    """The first part of a value on which hashing it would fail.

    If it `is_filtered`, its arrays are traced, and its lists and dicts are taken apart.
    """
    kind: Any = type(held.value)
    if is_array(held.value):
        return None if is_filtered else held
    is_taken_apart = is_filtered and kind in (list, dict)
    if kind.__hash__ is None and not is_taken_apart:
        return held
    parts = list_stored(held.value) if is_taken_apart else _list_hashed(held.value)
    is_a_tree = is_taken_apart or issubclass(kind, tuple) or hashes_its_leaves(held.value)
    for step, part in parts if depth else ():
        if found := _find_unhashable(Held(part, step, held), is_filtered and is_a_tree, depth - 1):
            return found
    return None


def _holds_an_array(held: Held) -> bool:
    return any(find_held([("", held.value)], is_array))


def _list_hashed(value: Any) -> list[Named]:
    """The parts that its hash is known to be made of."""
    kind: Any = type(value)
    if kind.__hash__ is tuple.__hash__ or hashes_its_leaves(value):
        return list_stored(value)
    fields = inspect.getattr_static(kind, "__dataclass_fields__", {})
    code = getattr(kind.__hash__, "__code__", None)
    if not (fields and code and code.co_filename.startswith("<")):  # The user may have written it.
        return []
    hashed = [f".{x.name}" for x in fields.values() if (x.compare if x.hash is None else x.hash)]
    return [(step, field) for step, field in list_stored(value) if step in hashed]


def _word(held: Held) -> tuple[str, ...]:
    value, path = held.value, held.path
    kind = type(value).__name__
    if tracers.is_tracer(value):
        return (f"{path} is traced, so it has no value that could be static.",)
    if is_array(value):
        fix = "Pass it as an ordinary argument, which is traced."
        return f"{path} is an array, which cannot be hashed.", fix
    fact = f"{path} is a {kind}, which cannot be hashed."
    if _holds_an_array(held):
        return fact, "It holds arrays, so pass those as an ordinary argument, which is traced."
    if kind in _FIXES:
        return fact, _FIXES[kind]
    if inspect.getattr_static(type(value), "__dataclass_fields__", None) is not None:
        return fact, f"Declare {kind} with @dataclass(frozen=True)."
    return (fact,)
